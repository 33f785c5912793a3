PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt
TOOL_INSTALL = $(@D)/bin/python -m pip install --quiet -c constraints.txt
# Each of the JOBS has its own pool of up to 8 ranks. With several, threads would only wait for each other.
JOBS ?= 2
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(JOBS) --dist worksteal
FAST := tests/plan tests/store tests/gradients tests/update tests/torch_api tests/step/test_one_answer.py \
	tests/hooks/test_forward.py tests/hooks/test_precision.py tests/hooks/test_weight_edits.py \
	tests/checkpoint/test_checkpoint_format.py tests/checkpoint/test_checkpoint_resume.py \
	--deselect tests/gradients/test_rounds.py::test_random_schedules_give_the_right_gradient

.PHONY: train test lint pytest test-fast test-benchmarks test-downstream test-tools test-pretrained bench

train: .venv/.plot-installed
	$(BIN)/halfstep train --nproc 2 --out runs/demo --overwrite

# The linters take one core for most of a minute, so they run beside the tests.
test: .venv/.dev-installed
	$(MAKE) --no-print-directory -j 2 lint pytest

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

pytest: .venv/.dev-installed
	$(PYTEST) --ignore tests/benchmark $(if $(ALL),,--sample)

test-fast: .venv/.dev-installed
	$(PYTEST) $(FAST)

test-benchmarks: .venv/.dev-installed
	$(PYTEST) tests/benchmark

# TRL and sentence-transformers, with tiny models that the tests build. The hub reads its settings on import, which the
# pool of ranks does before any test.
test-downstream: .venv/.downstream-installed
	HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 TQDM_DISABLE=1 OMP_NUM_THREADS=1 \
		$(BIN)/python -m pytest tests/integrations/check_*.py

# axolotl and ms-swift, through their own commands. axolotl pins the oldest transformers and Accelerate that we accept,
# so the tests of those two run beside it as well.
test-tools: .venv-axolotl/.installed .venv-ms-swift/.installed
	OMP_NUM_THREADS=1 .venv-axolotl/bin/python -m pytest tests/integrations/tools/check_axolotl.py
	OMP_NUM_THREADS=1 .venv-ms-swift/bin/python -m pytest tests/integrations/tools/check_ms_swift.py
	OMP_NUM_THREADS=1 .venv-axolotl/bin/python -m pytest tests/integrations/test_*transformers*.py \
		tests/integrations/test_*accelerate*.py

# Downloads four models from Hugging Face, about 1 GB.
test-pretrained: .venv/.dev-installed
	$(BIN)/python -m pytest tests/pretrained/check_models.py

bench: .venv/.plot-installed .venv/.deepspeed-installed
	PYTHONPATH=.venv/deepspeed $(BIN)/python -m benchmarks $(ARGS)

# DeepSpeed lives apart, where the tests' transformers does not find it.
.venv/.deepspeed-installed: .venv/.base-installed
	$(INSTALL) setuptools wheel ninja psutil pydantic
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(INSTALL) --no-build-isolation --no-deps --upgrade --target .venv/deepspeed \
		deepspeed einops hjson msgpack py-cpuinfo
	touch $@

# Torch goes in first, so that nothing else can pull in another build of it.
.venv/.base-installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) -e .
	touch $@

.venv/.plot-installed: .venv/.base-installed
	$(INSTALL) -e '.[plot]'
	touch $@

.venv/.dev-installed: .venv/.base-installed
	$(INSTALL) -e '.[dev]'
	touch $@

.venv/.downstream-installed: .venv/.dev-installed
	$(INSTALL) -e '.[dev-downstream]'
	touch $@

# Each tool pins its own libraries, so it has its own environment. A test compares that with the list from before halfstep.
.venv-%/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear $(@D)
	$(TOOL_INSTALL) torch
	$(TOOL_INSTALL) $* pytest pytest-timeout
	$(@D)/bin/python -m pip freeze > $(@D)/before-halfstep.txt
	$(TOOL_INSTALL) -e '.[transformers]'
	touch $@
