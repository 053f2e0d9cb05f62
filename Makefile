PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
DIST ?= dist
# Environments with large or conflicting packages live outside the checkout, and are built when missing.
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/loadmaster
RUST := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)
# The other environments import the package, and its extension, from the checkout.
FROM_CHECKOUT := PYTHONPATH=$(abspath python) LOADMASTER_LLAMA=$(CACHE)/llama
RUNTIME := 'backports.zstd; python_version < "3.14"' chardet jinja2 lazy-loader msgspec numpy nvidia-ml-py psutil ruamel.yaml tqdm pytest
# The frameworks that check our exports conflict with each other. Each is a folder that is laid over the heavy
# environment, which spares it a torch of its own.
VALIDATORS := $(patsubst tests/heavy/validators/%.txt,$(CACHE)/validators/%.ready,$(wildcard tests/heavy/validators/*.txt))

BENCHES := $(addprefix bench-,training batches inference serving placement sweeps)

.PHONY: run test test-all lint lint-workflows dist bench bench-growth bench-experts $(BENCHES)
# A benchmark needs the machine to itself.
.NOTPARALLEL:

run: $(VENV)/built
	@$(BIN)/loadmaster train llama-3.1-70b --cluster 64xH100 --seq-len 8192 --global-batch 128

test: $(VENV)/built $(VENV)/tools
	cargo test --locked --quiet
	$(BIN)/pytest -q -rs -n auto --dist loadfile --ignore tests/heavy

test-all: test $(CACHE)/heavy/ready $(VALIDATORS) $(CACHE)/llama.ready $(CACHE)/ray/ready
	$(FROM_CHECKOUT) LOADMASTER_VALIDATORS=$(CACHE)/validators LOADMASTER_RAY_PYTHON=$(CACHE)/ray/bin/python \
		$(CACHE)/heavy/bin/python -m pytest -q -rs tests/heavy

lint: $(VENV)/built $(VENV)/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/python -m mypy.stubtest loadmaster._core
	cargo fmt --all --check
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --locked --workspace --all-targets -- -D warnings

lint-workflows: $(CACHE)/actionlint.ready
	$(CACHE)/actionlint/bin/actionlint .github/workflows/*.yml

dist: $(BIN)/maturin
	$(BIN)/maturin build --release --locked --interpreter $(BIN)/python --out $(DIST)
	$(BIN)/maturin sdist --out $(DIST)

bench: $(BENCHES) bench-experts bench-growth

bench-growth: $(VENV)/built
	$(BIN)/python tools/measure_growth.py --page docs/performance/growth.md

# Peers conflict, so each part has its own environment. It then rewrites its table in the manual.
bench-placement: $(CACHE)/llama.ready
$(BENCHES): bench-%: $(VENV)/built $(CACHE)/%-peers/ready
	$(FROM_CHECKOUT) $(CACHE)/$*-peers/bin/python -m pytest -q benches/$* -W default --benchmark-quiet --benchmark-json=$(CACHE)/$*.json
	$(BIN)/python tools/bench_tables.py $(CACHE)/$*.json --page docs/$(if $(filter batches sweeps,$*),performance/$*.md,performance.md)

# Its peers are validators, laid over an environment with torch. They probe outside addresses, so there is no network.
bench-experts: $(VENV)/built $(CACHE)/batches-peers/ready $(VALIDATORS)
	PYTHONPATH=$(abspath python):$(CACHE)/validators/vllm:$(CACHE)/validators/sglang:$(CACHE)/validators/megatron-0.21 \
		VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 unshare --map-root-user --net \
		$(CACHE)/batches-peers/bin/python -m pytest -q benches/experts -W default --benchmark-quiet --benchmark-json=$(CACHE)/experts.json
	$(BIN)/python tools/bench_tables.py $(CACHE)/experts.json --page docs/performance.md

$(BIN)/maturin:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1' 'maturin>=1.9.4,<2'

$(VENV)/built: $(BIN)/maturin pyproject.toml $(RUST)
	VIRTUAL_ENV=$(abspath $(VENV)) env -u CONDA_PREFIX $(BIN)/maturin develop --release --locked
	@touch $@

$(VENV)/tools: $(BIN)/maturin pyproject.toml
	$(BIN)/pip install --quiet --group checks
	@touch $@

$(CACHE)/heavy/ready: PACKAGES := accelerate==1.16.0 bitsandbytes==0.50.2 datasets==5.2.0 gguf peft==0.22.0 playwright==1.66.1 torch==2.16.0 torchdata==0.11.0 transformers==5.27.1 trl==1.20.0
$(CACHE)/ray/ready: PACKAGES := ray==2.61.0
$(CACHE)/training-peers/ready: PACKAGES := llm-analysis==0.2.2 pytest-benchmark
$(CACHE)/batches-peers/ready: PACKAGES := lightbinpack==0.1.1 seqpacker==0.1.3 trl==1.20.0 verl==0.9.1 pytest-benchmark
$(CACHE)/inference-peers/ready $(CACHE)/serving-peers/ready $(CACHE)/sweeps-peers/ready: PACKAGES := pytest-benchmark
$(CACHE)/placement-peers/ready: PACKAGES := gguf pytest-benchmark
$(CACHE)/%/ready: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(RUNTIME) $(PACKAGES)
	@touch $@

$(CACHE)/validators/%.ready: tests/heavy/validators/%.txt | $(CACHE)/heavy/ready
	rm -rf $(basename $@)
	DS_BUILD_OPS=0 $(CACHE)/heavy/bin/pip install --quiet --no-deps --target $(basename $@) $$(grep -v '^#' $<)
	@touch $@

# The real engine, and a software Vulkan driver that gives it pretend GPUs.
$(CACHE)/llama.ready: PACKAGES := llama.cpp=9222 mesa-lavapipe
$(CACHE)/actionlint.ready: PACKAGES := actionlint=1.7.12
$(CACHE)/llama.ready $(CACHE)/actionlint.ready:
	@command -v micromamba >/dev/null || { echo "Install micromamba: it fetches $(PACKAGES) from conda-forge." >&2; exit 1; }
	rm -rf $(basename $@)
	micromamba create --quiet --yes --prefix $(basename $@) --channel conda-forge $(PACKAGES)
	@touch $@
