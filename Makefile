PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PINS := tests/constraints.txt
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: run test lint test-integration benchmark pins

run: $(VENV)/.runtime
	$(BIN)/dataservice serve $(ARGS)

test: lint .tools/.installed
	$(BIN)/pytest -n 2 --dist loadfile -q

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The heavy frameworks get an environment of their own: about 8 GB.
test-integration: .venv-integration/.installed
	.venv-integration/bin/pytest -q -o addopts=--import-mode=importlib --timeout 900 tests/integration tests/test_docs.py

benchmark: $(VENV)/.test
	$(BIN)/python -m benchmarks.headline $(ARGS)

# Moves the tests to the newest release of every library. torch's version is in pyproject.toml.
pins:
	rm -rf $(VENV)
	echo '# Written by `make pins`.' > $(PINS)
	$(MAKE) $(VENV)/.test
	$(BIN)/pip freeze --exclude-editable --exclude torch >> $(PINS)

%/bin/pip:
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install -q --upgrade 'pip>=25.1'

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.test: pyproject.toml $(PINS) | $(BIN)/pip
	$(BIN)/pip install -q -e '.[all]' --group test -c $(PINS)
	touch $@

.venv-integration/.installed: pyproject.toml | .venv-integration/bin/pip
	.venv-integration/bin/pip install -q -e '.[all,ray]' --group integration
	touch $@

# A real S3 server and a real browser. Their tests are skipped, with a reason, where these cannot be installed.
.tools/.installed:
	mkdir -p .tools
	-command -v weed || micromamba create -q -y -p $(CURDIR)/.tools/conda -c conda-forge seaweedfs
	-test ! -d .tools/conda || { mkdir -p .tools/bin && ln -sf ../conda/bin/weed .tools/bin/weed; }
	-command -v chromium || { test "$$(id -u)" = 0 && apt-get update -q && apt-get install -q -y chromium; }
	touch $@

.PRECIOUS: %/bin/pip
