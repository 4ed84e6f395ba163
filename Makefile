PYTHON ?= python3
BIN := .venv/bin
TORCH ?= 2.8.0
RESULTS ?= results
# A GPU machine that was brought .whl needs no network: it uses its own torch.
GPU_VENV := $(if $(wildcard .venv/installed),.venv,$(if $(wildcard .whl),.venv/offline,.venv))
GPU_PYTHON_VERSION ?= 3.12

.PHONY: train test test-slow test-exhaustive test-oldest test-differential test-timm lint docs reference test-gpu test-slurm soak bench bench-gpu wheels

train: .venv/installed
	$(BIN)/python -m src.train $(ARGS)

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

test-slow: .venv/installed
	$(BIN)/pytest -n 2 --dist loadgroup -m 'slow and not exhaustive' $(ARGS)

test-exhaustive: .venv/installed
	$(BIN)/pytest -n 2 --dist loadgroup -m 'slow and exhaustive' $(ARGS)

test-oldest: .venv/torch-$(TORCH)/installed
	.venv/torch-$(TORCH)/bin/python -m pytest -n 2 --dist loadgroup $(ARGS)

# ONWARD_SEED=1 draws other jobs.
test-differential: .venv/installed
	ONWARD_EXAMPLES=$(or $(EXAMPLES),5000) $(BIN)/pytest tests/train/test_differential.py $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/sphinx-build --quiet --fresh-env --nitpicky --fail-on-warning docs site

reference: .venv/installed
	$(BIN)/python docs/generate.py

test-gpu: $(GPU_VENV)/installed
	$(GPU_VENV)/bin/python -m pytest tests -m gpu -n auto --maxprocesses 10 \
		--junitxml $(RESULTS)/test-gpu.xml $(ARGS)

bench-gpu: $(GPU_VENV)/installed
	$(GPU_VENV)/bin/python tests/benchmarks/gpu.py --out $(RESULTS)/bench-gpu.json $(ARGS)

# Hydra's parser has no wheel on PyPI, so one is built first.
wheels: .venv/installed
	rm -rf .whl
	$(BIN)/pip wheel --quiet --wheel-dir .whl 'antlr4-python3-runtime==4.9.*'
	$(BIN)/pip download --quiet --dest .whl --find-links .whl --only-binary :all: \
		--python-version $(GPU_PYTHON_VERSION) --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		--constraint constraints.txt --requirement tests/gpu/wheels.txt

test-slurm: .venv/installed
	ONWARD_REQUIRE_SLURM=1 $(BIN)/pytest -m slurm $(ARGS)

soak: .venv/installed
	$(BIN)/python tests/benchmarks/soak.py $(ARGS)

bench: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python tests/benchmarks/bench.py $(ARGS)

# Lets the environment in the making see the packages of the Python named, behind its own.
inherit = $(1) -c 'import site; print(*(f"import site; site.addsitedir({each!r})\n" for each in site.getsitepackages()), sep="")' \
	> "$$(echo $(@D)/lib/python*/site-packages)/rest.pth"

.venv/offline/installed:
	$(PYTHON) -m venv --without-pip $(@D)
	$(call inherit,$(PYTHON))
	$(@D)/bin/python -m pip install --quiet --no-index --find-links .whl --requirement tests/gpu/wheels.txt
	$(@D)/bin/python -m pip install --quiet --no-index --no-deps --no-build-isolation --editable .
	touch $@

# Another torch, in front of the packages of .venv.
.venv/torch-%/installed: | .venv/installed
	$(BIN)/python -m venv $(@D)
	$(call inherit,$(BIN)/python)
	$(@D)/bin/pip install --quiet --no-compile torch==$*
	$(@D)/bin/pip install --quiet --no-deps --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,hf,libraries,lightning,tensorboard,wandb]'
	$(BIN)/python -m compileall -q src launchers
	touch $@

# timm needs torchvision, which brings a torch of its own.
test-timm: .venv-timm/installed
	.venv-timm/bin/pytest tests/libraries/test_optimizers.py -k timm -m "not gpu" $(ARGS)

.venv-timm/installed: pyproject.toml
	$(PYTHON) -m venv .venv-timm
	.venv-timm/bin/pip install --quiet --no-compile --editable . timm pytest pytest-timeout
	touch $@
