PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
GPU_WHEELS ?= .gpu-wheels
GPU_ARCHIVE ?= gpu-results.tar.gz
GPU_MACHINE ?= x86_64
GPU_FLAGS :=

.PHONY: help setup compiled demo lint format generated test test-cluster test-compat gpu-wheels test-gpu bundle bench

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-13s %s\n", $$1, $$2 }' Makefile

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@

setup: $(READY) ## Make the virtual environment

# Where PYTHONDONTWRITEBYTECODE is set, each of the tests' thousands of commands would compile the package anew.
compiled: $(READY)
	$(BIN)/python -m compileall -q gpudoctor

demo: $(READY) ## Hang a real 3-rank torch job on the CPU and diagnose it
	$(BIN)/gpudoctor demo

lint: $(READY) ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY) ## Reformat the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Most tests wait for a look to end, so there are more workers than cores.
test: lint compiled ## Lint, then run the tests
	$(BIN)/pytest -n 5 --dist worksteal -m "not cluster and not compat and not gpu"

test-cluster: compiled ## Test on real Slurm and ssh nodes in private namespaces (as root)
	$(BIN)/pytest -m cluster

test-compat: compiled ## Test other Pythons, dependency versions, frameworks and CUDA toolkits
	$(BIN)/pytest -n 2 -m compat

gpu-wheels: $(READY) ## Download what test-gpu needs on a machine with no network
	$(BIN)/python -m scripts.gpu_wheels "$(GPU_WHEELS)" --machine $(GPU_MACHINE)

test-gpu: ## Test on a real GPU, offline, with the torch that PYTHON has
	$(PYTHON) -m scripts.gpu_tests --wheels "$(GPU_WHEELS)" --archive "$(GPU_ARCHIVE)" $(GPU_FLAGS)

bundle: ## Build dist/gpudoctor, one file that needs nothing installed (needs micromamba)
	$(PYTHON) -m scripts.bundle dist

generated: $(READY) ## Rewrite the completions, schemas and generated pages
	$(BIN)/python -m scripts.generate

bench: compiled ## Run every benchmark beside its peer
	$(BIN)/python -m benchmarks
