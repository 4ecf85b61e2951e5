EXTRAS ?= dev
BIN := .venv/bin
# uv finds or downloads the Python of .python-version. Without one on PATH, a private copy is used.
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python .venv --compile-bytecode -c constraints.txt -e
# Editable installs are not compiled, so with PYTHONDONTWRITEBYTECODE each job would compile them.
COMPILE := $(BIN)/python -m compileall -q worker service

.PHONY: install serve test lint constraints

install: .venv/installed-$(EXTRAS)

# Options go in ARGS, as in: make serve ARGS="--port 9000"
serve: .venv/installed
	exec $(BIN)/onnxsmith serve $(ARGS)

test: install
	$(BIN)/pytest -n 2 $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# Pins the latest release of every dependency.
constraints: | $(filter .uv/%,$(UV))
	$(UV) pip compile --quiet --upgrade --all-extras --no-annotate --python-version $$(cat .python-version) \
		--custom-compile-command "make constraints" pyproject.toml -o constraints.txt

# Runs outside the checkout, where .python-version cannot point pyenv at a missing interpreter.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet --disable-pip-version-check uv

.venv/pyvenv.cfg: .python-version | $(filter .uv/%,$(UV))
	$(UV) venv --quiet --clear --python $$(cat .python-version) .venv

.venv/installed: pyproject.toml constraints.txt .venv/pyvenv.cfg | $(filter .uv/%,$(UV))
	$(INSTALL) .
	$(COMPILE)
	touch $@

.venv/installed-%: pyproject.toml constraints.txt .venv/pyvenv.cfg | $(filter .uv/%,$(UV))
	$(INSTALL) '.[$*]'
	$(COMPILE)
	touch $@ .venv/installed
