PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-integration test-long test-faults test-gpu lint install gl minio chromium

demo: install
	$(BIN)/prospect run demo --out runs/demo

test: install
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup --no-loadscope-reorder

test-integration: install
	$(BIN)/pytest -m 'integration and not long and not faults'

test-long: install
	$(BIN)/pytest -m long

test-faults: install minio
	$(BIN)/pytest -m faults

test-gpu: install
	$(BIN)/python -m benchmarks.gpu_suite $(STEPS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed gl

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[train,dev]'
	touch $@

# A real S3 server for the tests, from conda-forge. Without one, those that need it skip.
minio: install
	@command -v minio >/dev/null || test -x .venv/minio/bin/minio || \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/minio" --channel conda-forge minio-server

# These cannot go into .venv. As root on Debian or Ubuntu, as in a container, they are installed here.
# Anywhere else, `prospect` says if OpenGL is missing, and the tests that need Chromium skip.
gl: PACKAGES := libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libopengl0
chromium: PACKAGES := chromium
gl chromium:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && ! dpkg -s $(PACKAGES) >/dev/null 2>&1; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $(PACKAGES); \
	fi
