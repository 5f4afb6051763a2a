PYTHON ?= python3
VERSIONS ?= $(CURDIR)/build/versions
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# On all cores, which pip does not use. Some packages ship files that do not compile.
COMPILE := $(BIN)/python -m compileall -qq -j 0 .venv/lib catalog flows src store tasks >/dev/null 2>&1 || true

.PHONY: demo test test-slow test-versions lint wheel-check

demo: .venv/installed
	$(BIN)/lossbook demo

# Two workers with one thread each: most of the time goes to processes that wait for one another.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow

# The main commands with the lowest versions that pyproject.toml allows, and on the newest Python. It needs micromamba.
test-versions:
	.ci/test-versions "$(VERSIONS)" lowest
	.ci/test-versions "$(VERSIONS)" newest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src tests/api/typed_calls.py
	$(BIN)/lint-imports

wheel-check: .venv/installed-dev
	bash .ci/wheel-check

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing lossbook and its dependencies into .venv; the first time takes a few minutes."
	$(INSTALL) --editable .
	@$(COMPILE)
	touch $@

# Triton is for the kernel's tests. It stays out of site-packages, where transformers would import it in every run.
.venv/installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing lossbook and the test tools into .venv; the first time takes a few minutes."
	$(INSTALL) --editable '.[dev]'
	if [ "$$(uname)" = Linux ]; then $(INSTALL) --no-deps --upgrade --target .venv/triton triton; fi
	@$(COMPILE)
	touch .venv/installed $@
