PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
MEGATRON_NEWEST := 0.21.0
NEWEST := .megatron/$(MEGATRON_NEWEST)
NEWEST_TESTS := $(addprefix tests/megatron/test_,strategies.py sharded_state_dicts.py optimizers.py)
VLLM := 0.32.0
VLLM_VENV := .venv-vllm
VLLM_INSTALL := $(VLLM_VENV)/bin/uv pip install --quiet --python $(VLLM_VENV)/bin/python

.PHONY: demo test stress test-install test-megatron-newest test-vllm lint bench

demo: $(READY)
	$(BIN)/python examples/demo.py $(if $(MODEL),--model $(MODEL))

# Many tests wait for ranks, servers and deadlines, so more workers than cores pay.
test: $(READY)
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile $(ARGS)

# The trials of the promises, at full length.
stress: $(READY)
	CKPT_STRESS=1 $(BIN)/python -m pytest -s --timeout 0 tests/promises $(ARGS)

test-install: $(READY)
	$(BIN)/python -m pytest tests/packaging/check_install.py $(ARGS)

test-megatron-newest: $(READY) $(NEWEST)/.ready
	PYTHONPATH=$(abspath $(NEWEST)) EXPECTED_MEGATRON=$(MEGATRON_NEWEST) $(BIN)/python -m pytest $(NEWEST_TESTS) $(ARGS)

# Its packages were installed uncompiled, and each process of an engine imports thousands of their modules.
test-vllm: $(VLLM_VENV)/.ready
	PYTHONDONTWRITEBYTECODE= $(VLLM_VENV)/bin/python -m pytest tests/vllm $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group dev --editable ".[all]"
	touch $@

# The newest megatron-core declares Python 3.12. These are the two things that it needs of it.
define AS_PYTHON_312
import sys, typing, warnings
if sys.version_info < (3, 12):
    typing.override = lambda method: method
    warn = warnings.warn
    warnings.warn = lambda *args, skip_file_prefixes=(), **options: warn(*args, **options)
endef
export AS_PYTHON_312

# Laid over the usual environment, so that it runs on the same torch. It imports triton even on a CPU.
$(NEWEST)/.ready: | $(READY)
	rm -rf $(NEWEST)
	$(BIN)/python -m pip install --quiet --no-deps --only-binary :all: --python-version 3.12 --target $(NEWEST) \
		megatron-core==$(MEGATRON_NEWEST)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(NEWEST) triton==3.9.0
	echo "$$AS_PYTHON_312" > $(NEWEST)/sitecustomize.py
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
		megatron-core==0.16.1 peft pytest pytest-timeout hypothesis botocore
	touch $@
