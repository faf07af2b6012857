PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# These reach the recipes through the environment, so a path stays one word whatever it holds.
unexport PHOTOS DATA
export OPQUANT_PHOTOS := $(value PHOTOS)
export OPQUANT_DATA := $(value DATA)

.PHONY: demo test test-long test-gptq lint platforms docs conformance sweep benchmark

demo: $(READY)
	@$(BIN)/python examples/demo.py $${OPQUANT_PHOTOS:+-- "$$OPQUANT_PHOTOS"}

test: $(READY)
	$(BIN)/python -m pytest -n 2 -q -m 'not long'

test-long: $(READY)
	$(BIN)/python -m pytest -n 2 -q -m long

# gptqmodel needs a newer NumPy than Arm's tools allow, and two workers even on a small machine.
test-gptq: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)-gptq
	$(BIN)/uv pip install --quiet --system-certs --python $(VENV)-gptq/bin/python --editable '.[llm]' gptqmodel optimum torchvision hypothesis pytest
	GPTQMODEL_CPU_WORKERS=2 $(VENV)-gptq/bin/python -m pytest -q tests/llm/test_checkpoints.py -k gptq_and_awq

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# All extras must resolve to wheels on macOS and Windows. docopt is pure Python and has only a source archive.
platforms: $(READY)
	for platform in aarch64-apple-darwin x86_64-pc-windows-msvc; do \
		MACOSX_DEPLOYMENT_TARGET=15.0 $(BIN)/uv pip compile --quiet --system-certs --python $(BIN)/python pyproject.toml \
			--all-extras --python-platform $$platform --only-binary :all: --no-binary docopt >/dev/null || exit; \
	done

PUBLIC := rules validators rewrites runtimes targets backend language steps llm compat testing

docs: $(READY)
	$(BIN)/pdoc --docformat google --no-show-source --output-directory out/api opquant $(addprefix opquant.,$(PUBLIC))

conformance: $(READY)
	$(BIN)/python -m opquant.testing.conformance $(or $(ARGS),--matrix docs/support.md)

sweep: $(READY)
	$(BIN)/python -m opquant.testing.differential $(ARGS)

benchmark: $(READY)
	$(BIN)/python -m benchmarks.accuracy "$${OPQUANT_DATA:?Set DATA to the folder of the benchmark data}" $(ARGS)

# uv installs torch's several gigabytes far faster than pip.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --system-certs --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	touch $@
