# Needs only Python and make: uv is pip-installed into .tools/ when it is not on the PATH.

PYTHON ?= python3
BIN := .venv/bin
LOCAL_UV := .tools/uv/bin/uv
UV := $(or $(shell command -v uv),$(LOCAL_UV))
NEEDS_UV := $(filter $(LOCAL_UV),$(UV))

# `uv pip install` only adds, so whatever else a developer put in .venv stays.
# Without compiling, every start is several times slower where PYTHONDONTWRITEBYTECODE is set.
INSTALL := "$(UV)" pip install --quiet --compile-bytecode --python .venv \
	--constraints constraints.txt --editable ".[databento]"
PYTEST := $(BIN)/pytest -n auto --dist worksteal
EVERYTHING := --all-extras --group dev

# The tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint bench install constraints docs

demo: .venv/.installed
	$(BIN)/ingest demo

# ARGS reaches the tool: make test ARGS="-k merge", make bench ARGS="events --scale 0.1".
test: install
	$(PYTEST) -m "not slow" $(ARGS)

# The manual, the wheel, the benchmarks at a tiny scale, and the long runs of kills and schedules.
test-slow: install
	$(PYTEST) -m slow $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed
	@$(BIN)/python -m benchmarks $(ARGS)

docs: install
	$(BIN)/python docs/build_api.py

install: .venv/.installed-dev

# Pins the latest releases. Unlike a lock file, it names no registry, so it works behind any mirror.
# A constraint installs nothing, so the platform markers can go.
constraints: | $(NEEDS_UV)
	"$(UV)" pip compile --quiet pyproject.toml $(EVERYTHING) --upgrade --universal --fork-strategy fewest \
		--no-header --no-annotate --output-file constraints.txt
	sed -i.bak 's/ *;.*//' constraints.txt && rm constraints.txt.bak

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python $(NEEDS_UV)
	$(INSTALL)
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python $(NEEDS_UV)
	$(INSTALL) --requirements pyproject.toml $(EVERYTHING)
	@touch $@ .venv/.installed

$(BIN)/python: | $(NEEDS_UV)
	"$(UV)" venv --quiet --allow-existing .venv

$(LOCAL_UV):
	$(PYTHON) -m pip install --quiet --upgrade --target .tools/uv uv
