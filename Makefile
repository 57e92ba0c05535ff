# Every target that runs Kubernetes finds its programs through TEST_BIN.
WITH_TOOLS = TEST_BIN=$$(scripts/install-tools) && export TEST_BIN &&

.PHONY: test lint generate

test:
	$(WITH_TOOLS) cargo test --locked --workspace

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings

# Rewrites crds/ and the golden files from the Rust code.
generate:
	GENERATE=1 cargo test --locked --lib
