PYTHON ?= python3
SHELL := bash -o pipefail
BIN := $(CURDIR)/.venv/bin
UV := .uv/bin/uv
export PATH := $(BIN):$(PATH)
# Without cached bytecode, each process takes three times as long to import Foundry.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := --quiet --numprocesses 2 --dist worksteal
# These need no host, and depend on the versions of torch and transformers.
CORE_TESTS := tests/model tests/verify tests/cli tests/batching/test_steps.py tests/batching/test_core_alone.py \
	tests/objectives/test_pair_models.py tests/objectives/test_own_objective.py tests/objectives/test_policy_loss.py \
	tests/data/examples/test_every_template.py tests/data/examples/test_template_parts.py \
	tests/under_trainer tests/under_lm_eval
# Beside Foundry, TRL is installed for its chat templates alone: it needs a later transformers than Foundry allows.
TRL := trl==1.20.0
COMPOSER_TESTS := $(addprefix tests/under_composer/,test_train.py test_wrapper.py test_pipeline.py test_streaming.py)
LOCK := $(UV) pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate

.PHONY: setup quick test test-foundry test-core test-composer models lint demo bench lock

setup: .venv/.ready

$(UV):
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv==0.13.15

.venv/.ready: requirements.lock pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python .uv/bin/python .venv
	$(UV) pip sync --quiet --python .venv/bin/python requirements.lock
	$(UV) pip install --quiet --python .venv/bin/python --no-deps --editable . $(TRL)
	touch $@

# padless-core with transformers 5: with TRL and lm-eval on the newest torch, and with Composer and Streaming.
.venv-%/.ready: locks/%.lock plugin/pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python .uv/bin/python $(@D)
	$(UV) pip sync --quiet --python $(@D)/bin/python $<
	$(UV) pip install --quiet --python $(@D)/bin/python --no-deps --editable plugin
	touch $@

# A part of `make test` that reaches every folder of the source.
quick: setup
	$(BIN)/pytest $(PYTEST) -m "quick and not slow and not sweep"

test: test-foundry test-core test-composer

# A few of these start the other environments, to compare runs.
test-foundry: setup .venv-core/.ready .venv-composer/.ready
	$(BIN)/pytest $(PYTEST) -m "not sweep and not once"

test-core: .venv-core/.ready
	.venv-core/bin/pytest $(PYTEST) -m "not sweep" $(CORE_TESTS)

test-composer: .venv-composer/.ready
	.venv-composer/bin/pytest $(PYTEST) -m "not sweep" $(COMPOSER_TESTS)

# Rewrites the list of architectures, and runs the tests on every architecture, method of PEFT and chat template.
models: setup .venv-core/.ready .venv-composer/.ready
	$(BIN)/python tests/architectures.py
	.venv-core/bin/python tests/architectures.py
	$(BIN)/pytest $(PYTEST) -m "sweep or once"
	.venv-core/bin/pytest $(PYTEST) -m sweep $(CORE_TESTS)
	.venv-composer/bin/pytest $(PYTEST) -m sweep $(COMPOSER_TESTS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The launcher gives every rank a thread for every core, and threads that share a core are several times slower.
demo: export OMP_NUM_THREADS ?= 1
demo: export PYTHONWARNINGS ?= ignore
demo: export TRANSFORMERS_VERBOSITY ?= error
demo: setup
	rm -rf runs/demo
	$(BIN)/python demo/make_data.py
	$(BIN)/composer -n 2 -m llmfoundry.cli.cli train yamls/finetune.yaml \
		progress_bar=false 'code_paths=[demo/summary.py]' loggers.summary.predictions=runs/demo/predictions \
		| sed '/^Waiting up to/d'

runs/trl/.ready: benchmarks/trl-requirements.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python .uv/bin/python runs/trl
	$(UV) pip install --quiet --python runs/trl/bin/python --requirement $<
	touch $@

bench: setup .venv-core/.ready runs/trl/.ready
	$(BIN)/python -m benchmarks $(ARGS)

lock: | $(UV)
	$(LOCK) --extra dev pyproject.toml --output-file requirements.lock
	$(LOCK) --extra lm-eval plugin/pyproject.toml locks/tests.in locks/core.in --overrides locks/core-overrides.in \
		--output-file locks/core.lock
	$(LOCK) --extra composer --extra streaming plugin/pyproject.toml locks/tests.in --overrides plugin/overrides.txt \
		--output-file locks/composer.lock
