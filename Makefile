PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
UV := .uv/bin/uv
export PATH := $(BIN):$(PATH)
# Without cached bytecode, each process takes three times as long to import Foundry.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup test lint demo bench lock

setup: .venv/.ready

$(UV):
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv==0.13.15

# TRL is installed for its chat templates alone: it needs a later transformers than Foundry allows.
.venv/.ready: requirements.lock pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python .uv/bin/python .venv
	$(UV) pip sync --quiet --python .venv/bin/python requirements.lock
	$(UV) pip install --quiet --python .venv/bin/python --no-deps --editable . trl==1.20.0
	touch $@

test: setup
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The launcher gives every rank a thread for every core, and threads that share a core are several times slower.
demo: export OMP_NUM_THREADS ?= 1
demo: setup
	rm -rf runs/demo
	$(BIN)/python demo/make_data.py
	$(BIN)/composer -n 2 -m llmfoundry.cli.cli train yamls/finetune.yaml \
		'code_paths=[demo/summary.py]' loggers.summary.predictions=runs/demo/predictions

runs/trl/.ready: benchmarks/trl-requirements.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python .uv/bin/python runs/trl
	$(UV) pip install --quiet --python runs/trl/bin/python --requirement $<
	touch $@

bench: setup runs/trl/.ready
	$(BIN)/python -m benchmarks $(ARGS)

lock: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.10 --extra dev --no-header --no-annotate pyproject.toml \
		--output-file requirements.lock
