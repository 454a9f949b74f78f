PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
PYTEST := -m pytest -q
DEMO_DIR ?= runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: install demo test test-slow test-all lint format docs bench constraints clean

install: .venv/.installed

$(UV):
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rollscope needs Python 3.11 or later")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

.venv/.installed: pyproject.toml constraints.txt | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt --group dev \
		--editable '.[tensorboard,plot,workspace,mlflow,viewer,servers,parquet,gymnasium,nnx-ppo]'
	touch $@

demo: install
	$(BIN)/rollscope train --env cartpole --level all --percentiles 0,25,50,75,100 --histograms \
		--report-every auto --episode-window 32 --eval-every 50000 --video-every 300000 --logdir $(DEMO_DIR)
	@echo "TensorBoard is in $(BIN): first run  . $(BIN)/activate"

test: install
	$(BIN)/python $(PYTEST) $(ELSEWHERE) --numprocesses 2 -m "not slow and not heavy"

test-slow: install
	$(BIN)/python $(PYTEST) $(ELSEWHERE) --numprocesses 2 -m "slow or heavy"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: install
	$(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt --group docs
	$(BIN)/python -m mkdocs build
	@echo "To read and search it:  $(BIN)/python -m mkdocs serve"

bench: install
	$(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt --group bench
	$(BIN)/python -m benchmarks

# Libraries whose pins clash each get an environment: `make test-brax` builds .venv-brax from
# requirements/brax.txt and runs TESTS_brax there.
TESTS_envs := $(foreach name,gymnax brax playground jaxmarl,tests/envs/test_$(name).py)
TESTS_ray := tests/envs/test_ray.py tests/servers/test_ray.py
TESTS_brax := tests/integrations/test_brax.py
TESTS_sb3 := $(foreach name,sb3 torch rsl_rl,tests/integrations/test_$(name).py)
TESTS_rllib := tests/integrations/test_rllib.py
ELSEWHERE := $(addprefix --ignore ,$(TESTS_envs) $(TESTS_ray) $(TESTS_brax) $(TESTS_sb3) $(TESTS_rllib))
# What leans on JAX's transforms, its compiler or flax, and so may break with their versions.
TESTS_oldest := -m "not slow" tests/test_doctests.py tests/test_stored_formats.py tests/reducers/test_describe.py \
	$(foreach name,activations loops program replicas,tests/core/test_$(name).py)
TESTS_newest := $(TESTS_oldest)
ENVIRONMENTS := envs ray brax sb3 rllib oldest newest
NEWEST_PYTHON ?= $(firstword $(foreach python,python3.14 python3.13 python3.12,\
	$(shell $(python) -c 'import sys; print(sys.executable)' 2>/dev/null)))

test-all: test test-slow $(addprefix test-,$(ENVIRONMENTS))

test-%: .venv-%/.installed
	.venv-$*/bin/python $(PYTEST) $(TESTS_$*)

.PRECIOUS: .venv-%/.installed
.venv-%/.installed: requirements/%.txt pyproject.toml | $(UV)
	$(if $(filter newest,$*),$(or $(NEWEST_PYTHON),$(error Set NEWEST_PYTHON to a Python of 3.12 or later)),$(PYTHON)) \
		-m venv --clear .venv-$*
# Through pip, which honours a configured source of PyTorch's CPU build.
	$(if $(filter sb3 rllib,$*),.venv-$*/bin/python -m pip install --quiet torch==2.13.0)
	$(UV) pip install --quiet --python .venv-$*/bin/python --requirement $< pytest pytest-xdist hypothesis \
		--editable '.[tensorboard,servers]'
	touch $@

constraints: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --python-version 3.11 --no-header --no-annotate --group dev --group docs --group bench \
		$(addprefix --extra ,tensorboard plot workspace mlflow viewer servers parquet gymnasium nnx-ppo) --output-file constraints.txt

clean:
	rm -rf .venv .venv-* .*_cache
