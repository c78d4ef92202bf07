PYTHON ?= python3
VENV ?= .venv
# The torch that the published figures were measured with. The package itself accepts 2.11 and later.
TORCH ?= torch==2.13.0
VIEWER_PACKAGES ?= .peers/viewer
BIN := $(VENV)/bin

.PHONY: install peers demo control test test-slow test-all lint compile-kernels

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# The libraries that the tests and benchmarks compare with. They need another transformers, so they get their own.
peers: .peers/.installed $(VIEWER_PACKAGES)/.installed

.peers/.installed: Makefile
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --quiet "$(TORCH)"
	.peers/bin/pip install --quiet "$(TORCH)" numba 'sae-lens>=6.61,<7' circuit-tracer==0.5.0 eai-sparsify 'transformer-lens<4'
	.peers/bin/pip install --quiet --no-deps sae-bench==0.6.0 tabulate
	touch $@

# circuit-tracer's viewer loads these from the web. Its test serves npm's copies.
$(VIEWER_PACKAGES)/.installed: Makefile
	npm install --silent --ignore-scripts --no-audit --prefix $(VIEWER_PACKAGES) \
	  d3@7.9.0 d3-collection@1.0.7 d3-jetpack@2.3.0 dagre@0.8.5 pako@2.1.0
	touch $@

demo: install
	$(BIN)/python recipes/train_wcc.py --config configs/demo.yaml --out runs/demo
	$(BIN)/python -m analysis.feature_families runs/demo
	$(BIN)/dictlearn graph runs/demo/dictionaries/wcc-1024 --prompt-file examples/wrapped.txt --target '\n' --out runs/demo/graph

# A model made for the purpose of breaking lines, and its twin, which cannot know the next word. One core each.
control: install
	OMP_NUM_THREADS=1 $(MAKE) --jobs 2 study-control study-twin

KNOWN_control = 0.85
KNOWN_twin = 0

.PRECIOUS: runs/%/text.jsonl
runs/%/text.jsonl:
	$(BIN)/python recipes/control_model.py --known $(KNOWN_$*) --out runs/$*

study-%: runs/%/text.jsonl
	$(BIN)/dictlearn train --config configs/control.yaml --model.name runs/$*/model-made-for-the-purpose \
	  --data.source $< --out runs/$*/run
	$(BIN)/python -m analysis.feature_families runs/$*/run --text $< --only character_count line_width --causal-tokens 12k

# One thread a worker: the idle BLAS threads of one worker spin on the core of the other.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet --numprocesses 2 --no-loadscope-reorder --durations 20

test: install
	$(PYTEST) --dist loadfile -m "not slow"

test-slow: install
	$(PYTEST) --dist loadgroup -m slow

test-all: test test-slow

compile-kernels: install
	$(BIN)/python -m benchmarks.compile_kernels

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
