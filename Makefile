PYTHON ?= python3
VENV ?= .venv
PROCESSES ?= 2
pytest_in = $(1)/bin/python -m pytest --numprocesses $(PROCESSES) --dist loadgroup
PYTEST = $(call pytest_in,$(VENV))
export SPARK_LOCAL_IP ?= 127.0.0.1

NEWEST = test-newest-tensorflow test-newest-jax test-newest-torch
GENERATED = test-generated-tensorflow test-generated-jax test-generated-torch

.PHONY: demo test test-all test-cluster test-core test-newest $(NEWEST) test-oldest test-oldest-all test-middle test-jax
.PHONY: test-torch test-valkey environments soak lint bench bench-costs bench-waiting notebooks setup
.PHONY: bench-large-tables peers system-packages test-serving test-generated $(GENERATED)

demo: setup
	$(VENV)/bin/python -m distkeras.demo

test: setup
	$(PYTEST) -m "not slow" $(ARGS)

# Also long trainings, the notebooks, long fuzzing, 1,000 simulated runs with faults, and more of each kind on Spark.
test-all: setup
	$(PYTEST) $(ARGS)

# A standalone Spark cluster and Redis, each host in a network namespace of its own.
test-cluster: setup
	scripts/isolated.sh $(VENV)/bin/python -m pytest tests/standalone $(ARGS)

# A real `mlflow models serve`, in a new environment that has only the logged model's requirements.
test-serving: setup
	$(VENV)/bin/python -m pytest tests/mlflow_logging/new_environment.py $(ARGS)

# The contract suite in other environments. TESTS=tests/zoo runs the patterns of model instead.
TESTS ?= -m "contract and not slow"

# Its core on the newest libraries and on every floor, and the core of `test-cluster`.
test-core: override ARGS += -m core
test-core: test-cluster test-newest test-oldest

# On each backend, with the libraries that a plain `pip install` takes.
test-newest: $(NEWEST)

$(NEWEST): test-newest-%: .venvs/newest/.installed
	KERAS_BACKEND=$* $(call pytest_in,.venvs/newest) $(TESTS) $(ARGS)

# Generated models against `fit`, with other cases on each backend. CASES=40-59,73 runs those instead.
test-generated: $(GENERATED)

test-generated-tensorflow: CASES ?= 0-499
test-generated-jax: CASES ?= 500-599
test-generated-torch: CASES ?= 600-699
$(GENERATED): test-generated-%: .venvs/newest/.installed
	CASES=$(CASES) KERAS_BACKEND=$* $(call pytest_in,.venvs/newest) tests/generated $(ARGS)

test-oldest test-middle: test-%: .venvs/%/.installed
	$(call pytest_in,.venvs/$*) $(TESTS) $(ARGS)

# Every test but the notebook whose preset Keras 3.9's keras-hub cannot load.
# PySpark 3.5 has no Connect server, so its client talks to one of Spark 4.0.
test-oldest-all: .venvs/oldest/.installed
	.venvs/oldest/bin/python -m pip install --quiet --requirement requirements/oldest.txt --editable ".[dev,mlflow]"
	.venvs/oldest/bin/python -m pip install --quiet --no-deps --target .venvs/oldest/server pyspark==4.0.0
	$(call pytest_in,.venvs/oldest) -k "not 9_fine_tuning" $(ARGS)

# Pinned releases of the other backends, without TensorFlow.
test-jax test-torch: test-%: .venvs/others/.installed
	KERAS_BACKEND=$* $(call pytest_in,.venvs/others) $(TESTS) $(ARGS)

# On a machine with an NVIDIA card: the tests that need one, the contract suite and a turn of the benchmark.
# Each backend has an environment of its own, because their libraries of CUDA overwrite each other.
.PHONY: test-gpu has-gpu
GPU_BACKEND = $(or $(KERAS_BACKEND),tensorflow)
GPU_VENV = .venvs/gpu-$(GPU_BACKEND)
GPU_BENCH = $(GPU_VENV)/bin/python -m benchmarks.speed --repeats 1 --steps 100 --epochs 3
test-gpu: PROCESSES = 6
test-gpu: has-gpu $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/python -m pytest tests/gpu
	$(call pytest_in,$(GPU_VENV)) -p tests.gpu.conftest $(TESTS) $(ARGS)
	$(GPU_BENCH) --workers 1 --models mlp resnet transformer --contenders AllReduce ceiling tuned
	$(GPU_BENCH) --workers 2 --models resnet --contenders AllReduce

has-gpu:
	@nvidia-smi --list-gpus || { echo "This machine has no NVIDIA GPU, or no driver for it."; exit 1; }

.venvs/gpu-tensorflow/.installed: FOR_GPU = --editable ".[cu12]" "tensorflow[and-cuda]"
.venvs/gpu-jax/.installed: FOR_GPU = --editable ".[jax,cu13]" "jax[cuda13]"
.venvs/gpu-torch/.installed: FOR_GPU = --editable ".[torch,cu13]"
.venvs/gpu-%/.installed: setup.cfg requirements/core.txt requirements/default.txt requirements/testing.txt | has-gpu system-packages
	@echo "Installing distkeras and $* for CUDA into $(@D)"
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement requirements/testing.txt $(FOR_GPU)
	@touch $@

# The tests of Redis against Valkey, whose package from conda-forge also has a `redis-server`.
test-valkey: setup .venvs/valkey
	PATH=$(CURDIR)/.venvs/valkey/bin:$$PATH $(PYTEST) -m "not slow" tests/centre $(ARGS)

.venvs/valkey:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge valkey-server

# What `test-core` and `test-valkey` need beside `setup`.
environments: .venvs/newest/.installed .venvs/oldest/.installed .venvs/valkey

# What a user gets today: no pins and no constraints. Delete the folder to take newer releases.
.venvs/newest/.installed: setup.cfg requirements/core.txt requirements/default.txt requirements/testing.txt | system-packages
	@echo "Installing distkeras with the newest libraries into $(@D)"
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement requirements/testing.txt --editable ".[jax,torch]"
	@touch $@

.venvs/middle/.installed: PYTHON = python3.13
.venvs/%/.installed: requirements/%.txt requirements/core.txt requirements/testing.txt | system-packages
	@echo "Installing $< into $(@D)"
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet $(addprefix --requirement ,$^)
	$(@D)/bin/python -m pip install --quiet --no-deps --editable .
	@touch $@

# 100 random faults, and a long session. It takes over ten minutes, so CI leaves it out.
soak: setup
	$(VENV)/bin/python -m pytest tests/soak.py -s $(ARGS)

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache --no-logo
	$(VENV)/bin/mypy

# The tables of docs/performance.md. Run nothing beside these.
bench: setup peers .venvs/newest/.installed
	for name in speed encryption embeddings whole_runs start_up predicting recommending; do $(VENV)/bin/python -m benchmarks.$$name $(ARGS) || exit; done
	scripts/isolated.sh $(VENV)/bin/python -m benchmarks.buckets $(ARGS)
	for name in jax torch; do KERAS_BACKEND=$$name .venvs/newest/bin/python -m benchmarks.speed --contenders DDP AllReduce ceiling DOWNPOUR tuned fit $(ARGS) || exit; done
	for name in jax torch; do KERAS_BACKEND=$$name .venvs/newest/bin/python -m benchmarks.embeddings --sections trainers $(ARGS) || exit; done

# 8 GB of rows on 4 workers. It fails if a process takes more memory than it may. ARGS="--gigabytes 1" is smaller.
bench-large-tables: setup
	$(VENV)/bin/python -m benchmarks.large_tables $(ARGS)

bench-costs: setup
	for name in costs memory rows transport simulation; do $(VENV)/bin/python -m benchmarks.$$name || exit; done
	$(VENV)/bin/python -m benchmarks.control cost

# Slow workers, slow links, and the clocks of `compare`. The part `equal` also draws the README's plot.
bench-waiting: setup
	for part in spark simulated equal; do $(VENV)/bin/python -m benchmarks.stragglers $$part || exit; done
	scripts/isolated.sh $(VENV)/bin/python -m benchmarks.slow_links
	for part in same "same --seeds 3" straggler; do $(VENV)/bin/python -m benchmarks.clocks $$part || exit; done
	scripts/isolated.sh $(VENV)/bin/python -m benchmarks.clocks link

peers: .venvs/peer-torch/.installed .venvs/peer-torchrec/.installed .venvs/peer-elephas/.installed

# TorchRec asks for the CUDA build of FBGEMM, which would overwrite the one for a CPU.
.venvs/peer-torchrec/.installed: WITHOUT_DEPENDENCIES = torchrec==1.8.0
.venvs/peer-%/.installed: requirements/peer-%.txt
	@echo "Installing $< into $(@D)"
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	$(if $(WITHOUT_DEPENDENCIES),$(@D)/bin/python -m pip install --quiet --no-deps $(WITHOUT_DEPENDENCIES))
	@touch $@

# Runs the notebooks at full size, and stores their outputs.
notebooks: setup
	$(VENV)/bin/python notebooks/run.py notebooks/*.ipynb

setup: $(VENV)/.installed

system-packages:
	@PYTHON=$(PYTHON) sh scripts/system-packages.sh

$(VENV)/.installed: setup.cfg constraints.txt requirements/core.txt requirements/default.txt | system-packages
	@echo "Installing distkeras and its development tools into $(VENV)"
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[dev,mlflow]"
	@touch $@
