# Each target fetches what it needs. What is not Rust goes into .tools/; see scripts/need.

SHELL := bash
.SHELLFLAGS := -o pipefail -c
export PATH := $(PATH):$(HOME)/.cargo/bin:$(CURDIR)/.tools/bin

CONFIG ?= conf/rouse.toml
# Most end-to-end tests spend their time waiting, so more of them run than there are cores. This many
# run on Kubernetes, and beside them this many of all the others.
TEST_THREADS ?= 4
TEST = cargo test --workspace --locked --no-fail-fast
FUZZ_SECONDS ?= 600
# The manual's examples are the configuration's seeds.
SEED_configuration = awk '/^```/ { keep = /toml/; n++; next } keep { print > "fuzz/corpus/configuration/" n }' docs/*/*.md
FUZZ_TARGETS := $(basename $(notdir $(wildcard fuzz/targets/*.rs)))

.PHONY: run build dist bench soak fuzz cluster
.PHONY: test test-binaries test-programs test-kubernetes test-alone test-others lint lint-rust lint-others

## Build the binary with the quick profile, and serve the example.
run:
	@scripts/need cargo cc
	cargo build --profile quick --locked
	@scripts/need --optional python3 node
	@exec target/quick/rouse up --config $(CONFIG)

## Build the fastest binary, in target/release.
build:
	@scripts/need cargo cc
	cargo build --release --locked

## Pack the release binary as a tarball and a .deb, in target/dist.
dist: build
	scripts/dist target/release/rouse target/dist

## Lint everything, then run every test. The causes of any failures are repeated at the end.
test:
	@scripts/need cargo cc
	@$(MAKE) --no-print-directory --jobs 2 test-binaries test-programs
	@{ $(MAKE) --no-print-directory --keep-going --jobs 2 test-kubernetes test-others \
		&& $(MAKE) --no-print-directory test-alone; } 2>&1 | tee target/test.log \
		|| { grep -E -A2 'panicked at|^[0-9]+ violations' target/test.log; false; }

# One of these two compiles while the other downloads.
test-binaries: lint-rust
	$(TEST) --no-run

test-programs: lint-others
	@scripts/need --optional haproxy chromium curl git gitea pg_ctl redis-server prometheus promtool openssl kubernetes helm \
		caddy traefik ip docker compose docker-registry nginx llama-server autofission man

# The control plane, kubectl and Helm are written in Go. This gives them more memory, so they collect garbage less often.
test-kubernetes test-alone test-others: export GOGC ?= 400

# These share one control plane. They run as a process of their own, so that the other tests go on while
# one of these waits to have the cluster to itself.
test-kubernetes:
	$(TEST) -- --test-threads $(TEST_THREADS) kubernetes --skip whole_cluster::previews

# Each of these takes all of a small machine. One starts 90 pods at once. The other makes and removes containers
# as fast as Docker can, so that any test beside it would wait for the engine.
test-alone:
	$(TEST) -- --test-threads 1 whole_cluster::previews faults::docker

test-others:
	$(TEST) -- --test-threads $(TEST_THREADS) --skip kubernetes --skip faults::docker

lint: lint-rust lint-others

lint-rust:
	@scripts/need cargo cc
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- --deny warnings

lint-others:
	@scripts/need python3 node ruff mypy test-python shellcheck eslint tsc
	.tools/bin/ruff format --check .
	.tools/bin/ruff check .
	.tools/bin/mypy
	.tools/bin/eslint --config scripts/eslint.config.mjs conf controller/dashboard proxy/pages scripts testkit/apps
	.tools/bin/tsc --project scripts
	shellcheck scripts/need scripts/dist deploy/debian/p* .ci/run

## Measure Rouse beside its peers. BENCH="--help" lists the options.
bench: build
	@scripts/need python3 node nginx haproxy traefik h2load openssl kubernetes helm ip autofission docker
	cargo build --release --locked --package rouse-loadtest
	target/release/rouse-loadtest $(BENCH)

## Ten minutes of faults under traffic, on all three platforms. SOAK="--help" lists the options.
soak: build
	@scripts/need python3 openssl kubernetes helm docker
	cargo build --release --locked --package rouse-loadtest --bin rouse-soak
	target/release/rouse-soak $(SOAK)

## Fuzz each parser for FUZZ_SECONDS; `make -j2 fuzz` runs two at a time.
fuzz: $(FUZZ_TARGETS:%=fuzz-%)

# Sanitizers need a nightly compiler, and the parsers have no unsafe code.
fuzz-%:
	@scripts/need cargo cc cargo-fuzz
	mkdir -p fuzz/corpus/$* && $(or $(SEED_$*),cp fuzz/seeds/$*/* fuzz/corpus/$*)
	CARGO_PROFILE_RELEASE_LTO=false cargo fuzz run --sanitizer none $* fuzz/corpus/$* -- \
		-max_total_time=$(FUZZ_SECONDS) -timeout=10

## Run a Kubernetes control plane without containers until Ctrl-C, and print its kubeconfig.
cluster:
	@scripts/need cargo cc openssl kubernetes helm && scripts/need --optional ip
	cargo build --locked --workspace --bin rouse --bin rouse-cluster
	@target/debug/rouse-cluster
