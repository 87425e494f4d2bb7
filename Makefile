PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
MEGATRON_NEWEST := 0.21.0
NEWEST := .megatron/$(MEGATRON_NEWEST)
NEWEST_TESTS := $(addprefix tests/megatron/test_,strategies.py sharded_state_dicts.py optimizers.py)

.PHONY: demo test test-megatron-newest lint bench

demo: $(READY)
	$(BIN)/python examples/demo.py $(if $(MODEL),--model $(MODEL))

test: $(READY)
	$(BIN)/python -m pytest $(ARGS)

test-megatron-newest: $(READY) $(NEWEST)/.ready
	PYTHONPATH=$(abspath $(NEWEST)) EXPECTED_MEGATRON=$(MEGATRON_NEWEST) $(BIN)/python -m pytest $(NEWEST_TESTS) $(ARGS)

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
