PYTHON ?= python3
BIN := .venv/bin
TORCH ?= 2.8.0

.PHONY: train test test-slow test-oldest test-differential test-timm lint test-gpu test-slurm soak bench

train: .venv/installed
	$(BIN)/python -m src.train $(ARGS)

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

test-slow: .venv/installed
	$(BIN)/pytest -n 2 --dist loadgroup -m slow $(ARGS)

test-oldest: .venv/torch-$(TORCH)/installed
	.venv/torch-$(TORCH)/bin/python -m pytest -n 2 --dist loadgroup $(ARGS)

# ONWARD_SEED=1 draws other jobs.
test-differential: .venv/installed
	ONWARD_EXAMPLES=$(or $(EXAMPLES),5000) $(BIN)/pytest tests/engine/test_differential.py $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: .venv/installed
	$(BIN)/pytest -m gpu $(ARGS)

test-slurm: .venv/installed
	ONWARD_REQUIRE_SLURM=1 $(BIN)/pytest -m slurm $(ARGS)

soak: .venv/installed
	$(BIN)/python tests/benchmarks/soak.py $(ARGS)

bench: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python tests/benchmarks/bench.py $(ARGS)

# Another torch, in front of the packages of .venv.
.venv/torch-%/installed: | .venv/installed
	$(BIN)/python -m venv $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(@D)/lib/python*/site-packages)/rest.pth"
	$(@D)/bin/pip install --quiet --no-compile torch==$*
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,hf,libraries]'
	$(BIN)/python -m compileall -q src launchers
	touch $@

# timm needs torchvision, which brings a torch of its own.
test-timm: .venv-timm/installed
	.venv-timm/bin/pytest tests/libraries/test_optimizers.py -k timm -m "not gpu" $(ARGS)

.venv-timm/installed: pyproject.toml
	$(PYTHON) -m venv .venv-timm
	.venv-timm/bin/pip install --quiet --no-compile --editable . timm pytest pytest-timeout
	touch $@
