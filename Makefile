# Every target that runs Kubernetes finds its programs through TEST_BIN.
WITH_TOOLS = TEST_BIN=$$(scripts/install-tools $@) && export TEST_BIN &&
TARGET = $(or $(CARGO_TARGET_DIR),target)

.PHONY: demo test interop lint generate

demo:
	cargo build --locked --workspace --bins --examples
	$(WITH_TOOLS) $(TARGET)/debug/examples/demo $(TARGET)/debug/fleet-agent-operator

test:
	$(WITH_TOOLS) cargo test --locked --workspace

# Needs FLEET_BIN: see docs/compatibility.md.
interop:
	$(WITH_TOOLS) cargo test --locked --workspace --test interop

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --test interop -- -D warnings

# Rewrites crds/ and the golden files from the Rust code.
generate:
	GENERATE=1 cargo test --locked --lib
