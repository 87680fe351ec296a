# Each target but gpu-check sets up .venv first. Pass flags with ARGS: make train ARGS="--seed 1"
PYTHON ?= $(if $(filter Windows_NT,$(OS)),python,python3)
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
TRL_PYTHON := $(subst .venv,.venv-trl,$(BIN))/python
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup
# Many tests start Python again, which would otherwise compile the source each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-long test-slow benchmark oracle gpu-check

# The launcher's flags state its defaults, which it would warn about. --quiet drops its own traceback.
train: .venv/installed
	$(BIN)/accelerate launch --quiet --num_processes 1 --num_machines 1 --mixed_precision no \
		--dynamo_backend no ppo_train.py $(ARGS)

test: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(MAKE) --no-print-directory --jobs 2 mypy pytest

.PHONY: mypy pytest
mypy:
	$(BIN)/mypy
pytest:
	$(PYTEST) $(ARGS)

test-long: .venv/installed-for-tests .venv-openenv/installed
	$(PYTEST) -m "long and not slow" $(ARGS)

test-slow: .venv/installed-for-tests .venv-clients/installed
	$(BIN)/python -m pip install -c requirements.txt -e ".[reasoning-gym,textworld]"
	$(BIN)/pytest -m slow $(ARGS)

benchmark: .venv/installed-for-tests .venv-trl/installed
	$(BIN)/python -m benchmarks.speed --trl_python $(TRL_PYTHON) $(ARGS)
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.hybrid
	$(BIN)/python -m benchmarks.pictures
	$(BIN)/python -m benchmarks.kernel_count
	$(BIN)/python -m benchmarks.sharding
	$(BIN)/python -m benchmarks.turn_cost
	$(BIN)/python -m benchmarks.control

oracle: .venv/installed .venv-trl/installed
	$(BIN)/python -m benchmarks.trl_oracle --trl_python $(TRL_PYTHON) $(ARGS)

# A GPU machine may have no network, so this installs nothing. Unless PYTHON is given, it prefers .venv.
gpu-check:
	$(or $(if $(filter file,$(origin PYTHON)),$(if $(wildcard .venv/installed),$(BIN)/python)),$(PYTHON)) \
		-m benchmarks.gpu_check $(ARGS)

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c requirements.txt -e ".[babyai,endpoint,forecast,gymnasium,math,mcp,openenv,pettingzoo,pictures,plot,python,search,serve]"
	echo installed > $@

.venv/installed-for-tests: .venv/installed
	$(BIN)/python -m pip install -r requirements.txt
	echo installed > $@

# OpenEnv's server and the agent frameworks need other versions of some libraries than text-env does.
.venv-openenv/installed .venv-clients/installed: .venv-%/installed: tests/requirements-%.txt
	$(PYTHON) -m venv .venv-$*
	$(subst .venv,.venv-$*,$(BIN))/python -m pip install --no-compile -r $<
	echo installed > $@

.venv-trl/installed: benchmarks/requirements-trl.txt
	$(PYTHON) -m venv .venv-trl
	$(TRL_PYTHON) -m pip install -r $<
	echo installed > $@
