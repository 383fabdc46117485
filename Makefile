PYTHON ?= python3
BIN := .venv/bin
VLLM ?= 0.36.0
ENGINES := .venv/engines-$(VLLM)
# Most installed modules are never imported, so bytecode is made on first use, and must be kept.
INSTALL = $(BIN)/pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE
CUDA_SOURCES = $(shell find src tests -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h')
# cuda.bindings probes the driver for functions that it may lack, which memcheck would report as API errors.
SANITIZE = PYTORCH_NO_CUDA_MEMORY_CACHING=1 KEYSIEVE_TEST_CASES=10 compute-sanitizer --error-exitcode 1 \
  --report-api-errors no --tool
SANITIZED = tests/ops/topk/test_strategies.py tests/ops/select_tokens/test_sm90.py tests/ops/attention/test_sm90.py
# Without the caching allocator no graph can be captured.
PORTABLE = tests/ops/select_tokens/test_tokens.py tests/ops/attention/test_sparse.py -m "gpu and not large" -k "portable and not graph"
FOR_RACECHECK = -m "gpu and not large and not falls_back"

.PHONY: run soak test test-oldest test-engines lint format bench sanitize docs

run: .venv/installed
	$(BIN)/keysieve run $(ARGS)

soak: .venv/installed
	$(BIN)/keysieve soak $(ARGS)

test: .venv/installed-dev .venv/megatron
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal $(ARGS)

# The newer huggingface_hub in .venv registers a pytest plugin that the older one lacks.
test-oldest: .venv/installed-dev .venv/oldest
	PYTHONPATH=.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 $(BIN)/pytest \
	  tests/integrations/transformers -m "not newest_only and not emulated"

# Each engine gets a process of its own, as they register the same torch operators.
test-engines: $(ENGINES)/installed
	for engine in vllm sglang on_hopper; do \
	  KEYSIEVE_TEST_ENGINES=1 $(ENGINES)/bin/python -m pytest tests/integrations/engines/$$engine || exit; \
	done

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES)
	$(BIN)/mypy

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CUDA_SOURCES)

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

sanitize: .venv/installed-dev
	$(SANITIZE) memcheck --kernel-name kns=keysieve_ $(BIN)/python -m pytest $(SANITIZED) -m "gpu and not large"
	$(SANITIZE) racecheck --kernel-name kns=keysieve_topk $(BIN)/python -m pytest $(SANITIZED) $(FOR_RACECHECK)
	KEYSIEVE_TEST_RACES=1 $(SANITIZE) racecheck --kernel-name kns=keysieve_token_score --kernel-name kns=keysieve_attention \
	  $(BIN)/python -m pytest $(filter-out %/test_strategies.py,$(SANITIZED)) $(FOR_RACECHECK)
	$(SANITIZE) memcheck --kernel-name kns=keysieve_ $(BIN)/python -m pytest $(PORTABLE)
	$(SANITIZE) racecheck --kernel-name kns=keysieve_token_score --kernel-name kns=keysieve_attention $(BIN)/python -m pytest $(PORTABLE)
	$(SANITIZE) memcheck --kernel-name kns=keysieve_ $(BIN)/python -m pytest tests/ops/gradients -m "gpu and memcheck"

docs: .venv/installed
	$(BIN)/python -m benchmarks.report

.venv/created:
	$(PYTHON) -m venv .venv
	touch $@

.venv/installed: pyproject.toml constraints.txt | .venv/created
	$(INSTALL) --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | .venv/created
	$(INSTALL) --constraint constraints.txt --editable ".[dev]"
	touch $@ .venv/installed

# About 10 GB. SGLang's own kernel wheels need a GPU, and vLLM brings most of what else it imports.
$(ENGINES)/installed: pyproject.toml
	$(PYTHON) -m venv $(ENGINES)
	$(ENGINES)/bin/pip install vllm==$(VLLM) gguf hypothesis ipython meteorjson pytest scipy
	$(ENGINES)/bin/pip install --no-deps sglang==1.0.1 --editable .
	touch $@

.venv/oldest: pyproject.toml | .venv/created
	$(INSTALL) --upgrade --no-warn-conflicts --target $@ "transformers==5.17.*" "numpy<2.4"
	touch $@

# Its wheels are for Python 3.12, but the parts that the tests use also run on older ones.
.venv/megatron: Makefile | .venv/created
	$(INSTALL) --upgrade --no-deps --only-binary=:all: --python-version 3.12 --ignore-requires-python \
	  --target $@ "megatron-core==0.21.*"
	touch $@
