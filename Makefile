PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# One of each minor release after the 0.16 of the usual environment. verl pins 0.18.0.
MEGATRONS := 0.17.1 0.18.0 0.19.2 0.20.1 0.21.0
TRANSFORMERS_4 := .transformers/4.57.6
HOSTS := .trainers/hosts
TITAN_VENV := .venv-titan
VLLM := 0.36.0
VLLM_VENV := .venv-vllm
VLLM_INSTALL := $(VLLM_VENV)/bin/uv pip install --quiet --python $(VLLM_VENV)/bin/python
QUICK_TESTS := tests/core tests/planning/test_balance.py tests/planning/test_layout.py tests/planning/test_load.py \
	tests/distributed/test_coordinator.py tests/distributed/test_store_traffic.py \
	tests/storage/test_conformance.py tests/storage/test_local.py \
	tests/strategies/test_commit.py tests/strategies/test_extending.py tests/strategies/test_format_versions.py \
	tests/strategies/test_fully_parallel.py tests/strategies/test_torch_dist.py tests/strategies/test_zarr.py \
	tests/state tests/pipeline tests/promises/test_power_loss.py \
	tests/manager/test_manager.py tests/manager/test_resume.py tests/manager/test_history.py \
	tests/interop/weights/test_stream.py tests/interop/megatron/test_lookalikes.py \
	tests/tools/test_commands.py tests/test_public_api.py
CORE_TESTS := tests/core tests/distributed tests/state tests/pipeline \
	$(addprefix tests/strategies/test_,commit.py exchange.py format.py format_versions.py fully_parallel.py \
		per_rank.py pickles.py torch_dist.py) \
	$(addprefix tests/manager/test_,manager.py exact_resume.py data_position.py overlap.py resume.py)
CLUSTERS := gcs or azure or test_clouds or test_peer_copies or test_node_losses or test_published_weights

# Python 3.12.1 is one of the three releases that cannot start a thread at exit.
VERSIONS := oldest middle newest
VERSION_oldest := 3.11 torch==2.8.0
VERSION_middle := 3.12.1 torch==2.11.0
VERSION_newest := 3.13 torch
VERSION_bare := $(VERSION_middle)
TEST_PACKAGES := psutil pytest pytest-timeout pytest-xdist hypothesis cloudpickle torchdata s3fs zarr

# uv installs packages uncompiled, and each rank imports thousands of their modules.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: azurite demo test test-clusters test-quick test-versions stress test-install test-megatrons test-transformers-4 test-trainers test-vllm lint bench

demo: $(READY)
	$(BIN)/python examples/demo.py $(if $(MODEL),--model $(MODEL))

# Many tests wait for ranks, servers and deadlines, so more workers than cores pay.
test: $(READY)
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile -k "not ($(CLUSTERS))" $(ARGS)

test-clusters: $(READY)
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile -k "$(CLUSTERS)" $(ARGS)

test-quick: $(READY)
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile $(QUICK_TESTS) $(ARGS)

test-versions: $(READY) $(VERSIONS:%=.venv-%/.ready) .venv-bare/.ready
	for name in $(VERSIONS); do \
		.venv-$$name/bin/python -m pytest --numprocesses 3 --dist loadfile -k "not megatron" $(CORE_TESTS) $(ARGS) || exit; \
	done
	CKPT_PYTHONS="$(VERSIONS:%=.venv-%/bin/python)" $(BIN)/python -m pytest tests/packaging/check_versions.py
	CKPT_TEST_DEVICE=cpu .venv-bare/bin/python -m pytest tests/gpu
	CKPT_TEST_DEVICE=cpu .venv-bare/bin/python -m benchmarks gpu --repeats 1

# The trials of the promises and the sweeps of optimizers and architectures, at full length.
stress: $(READY)
	CKPT_STRESS=1 $(MAKE) test-trainers ARGS="-rP --timeout 0 -k kills"
	CKPT_STRESS=1 $(BIN)/python -m pytest -s --timeout 0 tests/promises tests/interop/test_optimizer_sweep.py \
		tests/interop/huggingface/test_sweep.py $(ARGS)

test-install: $(READY)
	$(BIN)/python -m pytest tests/packaging/check_install.py $(ARGS)

# A short test on each release, and more on the newest. They need Python 3.12.
test-megatrons: .venv-middle/.ready $(MEGATRONS:%=.megatron/%/.ready)
	for release in $(MEGATRONS); do \
		PYTHONPATH=$(CURDIR)/.megatron/$$release EXPECTED_MEGATRON=$$release .venv-middle/bin/python -m pytest \
			tests/interop/megatron/test_releases.py $(ARGS) || exit; \
	done
	PYTHONPATH=$(CURDIR)/.megatron/$(lastword $(MEGATRONS)) EXPECTED_MEGATRON=$(lastword $(MEGATRONS)) \
		.venv-middle/bin/python -m pytest \
		$(addprefix tests/interop/megatron/test_,strategies.py sharded_state_dicts.py optimizers.py) $(ARGS)

test-transformers-4: $(READY) $(TRANSFORMERS_4)/.ready
	PYTHONPATH=$(abspath $(TRANSFORMERS_4)) $(BIN)/python -m pytest --numprocesses 2 --dist loadfile \
		-p no:huggingface_hub -m "not transformers_5" tests/interop/huggingface $(ARGS)

test-trainers: $(READY) $(HOSTS)/.ready $(TITAN_VENV)/.ready
	PYTHONPATH=$(abspath $(HOSTS)) CKPT_HOSTS=usual $(BIN)/python -m pytest --numprocesses 2 tests/hosts $(ARGS)
	CKPT_HOSTS=torchtitan $(TITAN_VENV)/bin/python -m pytest --numprocesses 2 tests/hosts $(ARGS)

test-vllm: $(VLLM_VENV)/.ready
	$(VLLM_VENV)/bin/python -m pytest tests/interop/vllm/engine $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY) $(HOSTS)/.ready
	PYTHONPATH=$(abspath $(HOSTS)) $(BIN)/python -m benchmarks $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group dev --editable ".[all]"
	touch $@

azurite: .azurite/.ready

.azurite/.ready:
	mkdir -p .azurite
	echo '{}' > .azurite/package.json
	cd .azurite && npm install --silent --no-audit --no-fund --ignore-scripts azurite@3.35.0
	touch $@

# ckpt itself is not installed in these, and the bare one has only its dependencies and pytest. They share uv's cache.
$(VERSIONS:%=.venv-%/.ready) .venv-bare/.ready: .venv-%/.ready: pyproject.toml | $(READY)
	$(BIN)/uv venv --quiet --clear --python $(firstword $(VERSION_$*)) .venv-$*
	$(BIN)/uv pip install --quiet --python .venv-$*/bin/python --requirements pyproject.toml $(lastword $(VERSION_$*)) \
		$(if $(filter bare,$*),pytest,$(TEST_PACKAGES))
	touch $@

# Each is laid over the environment with Python 3.12.
.megatron/%/.ready: | .venv-middle/.ready
	rm -rf .megatron/$*
	$(BIN)/uv pip install --quiet --no-deps --python .venv-middle/bin/python --target .megatron/$* megatron-core==$*
	touch $@

# Laid over the usual environment.
$(TRANSFORMERS_4)/.ready: | $(READY)
	rm -rf $(TRANSFORMERS_4)
	$(BIN)/python -m pip install --quiet --no-deps --target $(TRANSFORMERS_4) \
		transformers==$(notdir $(TRANSFORMERS_4)) "huggingface_hub<1" "tokenizers==0.22.*"
	touch $@

# Laid over the usual environment too, whose own tests show that DeepSpeed's folders are read without it.
$(HOSTS)/.ready: | $(READY)
	rm -rf $(HOSTS)
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(BIN)/python -m pip install --quiet --no-deps --target $(HOSTS) \
		deepspeed==0.20.4 hjson msgpack ninja py-cpuinfo lightning==2.6.6 lightning-utilities torchmetrics trl==1.20.0 \
		verl==0.9.1 ray tensordict==0.10.0 pyvers orjson hydra-core omegaconf antlr4-python3-runtime==4.9.3 codetiming \
		importlib_metadata zipp
	rm -rf $(HOSTS)/tests # verl installs its own, which would hide ours.
	touch $@

# torchtitan needs a newer torch than the usual one.
$(TITAN_VENV)/.ready: pyproject.toml | $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(TITAN_VENV)
	$(BIN)/uv pip install --quiet --python $(TITAN_VENV)/bin/python --requirements pyproject.toml torch torchtitan==0.4.0 \
		transformers s3fs pytest pytest-timeout pytest-xdist cloudpickle
	touch $@

# vLLM pins much, so it gets an environment of its own. What its wheel requires after torch is for CUDA, and left out,
# as is triton. pip installs torch, so that it is the same build as in the usual environment; uv is faster for the rest.
$(VLLM_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python -m pip install --quiet --no-compile --no-deps torch==2.13.0 uv
	$(VLLM_INSTALL) --no-deps vllm==$(VLLM)
	sed -n 's/^Requires-Dist: //p' $(VLLM_VENV)/lib/python*/site-packages/vllm-$(VLLM).dist-info/METADATA \
		| sed '/^torch==/q' > $(VLLM_VENV)/requirements.txt
	echo triton > $(VLLM_VENV)/excluded.txt
	$(VLLM_INSTALL) --requirements $(VLLM_VENV)/requirements.txt --excludes $(VLLM_VENV)/excluded.txt --editable . \
		megatron-core==0.16.1 peft pytest pytest-timeout cloudpickle
	touch $@
