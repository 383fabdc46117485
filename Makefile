PYTHON ?= python3
BIN := .venv/bin
# Most installed modules are never imported, so bytecode is made on first use, and must be kept.
INSTALL = $(BIN)/pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE
CUDA_SOURCES = $(shell find src tests -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h')
# cuda.bindings probes the driver for functions that it may lack, which memcheck would report as API errors.
SANITIZE = PYTORCH_NO_CUDA_MEMORY_CACHING=1 KEYSIEVE_TEST_CASES=10 compute-sanitizer --error-exitcode 1 \
  --report-api-errors no --tool
SANITIZED = tests/ops/topk/test_strategies.py tests/ops/select_tokens/test_sm90.py tests/ops/attention/test_sm90.py
SANITIZED_CASES = not (ten_thousand or long_mixed or chunked or graph or real_layer)
GRADIENT_CASES = hoppers_ring or tallied or (test_blocks and 128)
REDOING_CASES = redone or small_scratch or out_of_order
NOT_FOR_OLDEST = emulated or functionalised or compiled_model or compiled_calls or test_replay or as_large or fsdp or \
  newer_release or (test_trainers and not batch_is_split) or \
  same_bits or several_runs or teaches_all or (one_graph and not qwen) or \
  ((from_a_padded or sampled or from_a_single or any_size or beyond_our_limit or checkpointing or anywhere) \
    and not (deepseek_v4 or qwen))

.PHONY: run soak test test-oldest test-engines lint format bench sanitize docs

run: .venv/installed
	$(BIN)/keysieve run $(ARGS)

soak: .venv/installed
	$(BIN)/keysieve soak $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal $(ARGS)

# The newer huggingface_hub in .venv registers a pytest plugin that the older one lacks.
# It leaves out the slow tests that the release has no bearing on, and runs the slowest on fewer families.
test-oldest: .venv/installed-dev .venv/oldest
	PYTHONPATH=.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 $(BIN)/pytest \
	  tests/integrations/transformers -k "not ($(NOT_FOR_OLDEST))"

# Each engine gets a process of its own, as they register the same torch operators.
test-engines: .venv/engines/installed
	for engine in vllm sglang; do \
	  KEYSIEVE_TEST_ENGINES=1 .venv/engines/bin/python -m pytest tests/integrations/engines/$$engine || exit; \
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
	$(SANITIZE) memcheck --kernel-name kns=keysieve_ $(BIN)/python -m pytest -m gpu $(SANITIZED) -k "$(SANITIZED_CASES)"
	$(SANITIZE) racecheck --kernel-name kns=keysieve_topk $(BIN)/python -m pytest -m gpu $(SANITIZED) \
	  -k "$(SANITIZED_CASES) and not ($(REDOING_CASES))"
	KEYSIEVE_TEST_RACES=1 $(SANITIZE) racecheck --kernel-name kns=keysieve_score --kernel-name kns=keysieve_attention \
	  $(BIN)/python -m pytest -m gpu $(filter-out %/test_strategies.py,$(SANITIZED)) \
	  -k "$(SANITIZED_CASES) and not ($(REDOING_CASES))"
	$(SANITIZE) memcheck --kernel-name kns=keysieve_ $(BIN)/python -m pytest -m gpu tests/ops/gradients -k "$(GRADIENT_CASES)"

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
.venv/engines/installed: pyproject.toml
	$(PYTHON) -m venv .venv/engines
	.venv/engines/bin/pip install vllm==0.35.0 gguf hypothesis ipython meteorjson pytest scipy
	.venv/engines/bin/pip install --no-deps sglang==1.0.1 --editable .
	touch $@

.venv/oldest: pyproject.toml | .venv/created
	$(INSTALL) --upgrade --no-warn-conflicts --target $@ "transformers==5.17.*" "numpy<2.4"
	touch $@
