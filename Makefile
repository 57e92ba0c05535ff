# Every target that runs Kubernetes finds its programs through TEST_BIN.
WITH_TOOLS = TEST_BIN=$$(scripts/install-tools $@) && export TEST_BIN &&
TARGET = $(or $(CARGO_TARGET_DIR),target)

.PHONY: demo test bench soak fuzz interop upgrade lint lint-scripts audit generate dist

demo:
	cargo build --locked --workspace --bins --examples
	$(WITH_TOOLS) $(TARGET)/debug/examples/demo $(TARGET)/debug/fleet-agent-operator

test:
	$(WITH_TOOLS) cargo test --locked --workspace

# docs/performance.md has its variables. Unlike in tests, each Kubernetes process gets every core.
bench:
	$(WITH_TOOLS) GOMAXPROCS=$$(nproc) cargo bench --locked --bench scale

# The long runs of docs/reliability.md.
soak: export CRASH_POINTS ?= 1000
soak: export HISTORIES ?= 500
soak: export SOAK_MINUTES ?= 30
soak: export OUTAGE_SECONDS ?= 60
soak: export ROLLOUT_HISTORIES ?= 10000
soak:
	cargo test --locked --workspace --lib -- --nocapture rollout::tests::histories
	$(WITH_TOOLS) cargo test --locked --workspace --test cluster -- --nocapture reliability::$(ONLY)

# Needs `cargo install cargo-fuzz`. Our code has no unsafe block, so no sanitizer is used.
FUZZ_SECONDS ?= 600
FUZZ_TARGETS = $(addprefix fuzz-,$(notdir $(wildcard fuzz/seeds/*)))
fuzz: $(FUZZ_TARGETS)
fuzz-%:
	mkdir -p fuzz/corpus/$*
	cargo fuzz run --sanitizer none $* fuzz/corpus/$* fuzz/seeds/$* -- -max_total_time=$(FUZZ_SECONDS) -timeout=10

# Needs FLEET_BIN: see docs/compatibility.md.
interop:
	$(WITH_TOOLS) cargo test --locked --workspace --test interop

# Needs FLEET_BIN too, and an earlier release's binary in OLD_BIN.
upgrade:
	cargo build --locked --workspace --bins --examples
	$(WITH_TOOLS) $(TARGET)/debug/examples/upgrade "$(OLD_BIN)" $(TARGET)/debug/fleet-agent-operator

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --test interop -- -D warnings
	$(MAKE) lint-scripts

lint-scripts:
	bin=$$(scripts/install-tools lint) && export PATH="$$bin:$$PATH" && shellcheck scripts/* .ci/run && actionlint

# Needs cargo-deny. Advisories need its database, so CI checks only licences.
audit:
	cargo deny --locked check licenses advisories

# Rewrites crds/ and the golden files from the Rust code.
generate:
	GENERATE=1 cargo test --locked --lib

# Every file of a release. CONTRIBUTING.md has the steps around it.
dist:
	scripts/dist
