# Each target installs what it needs into .venv, at the versions in requirements.lock.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c requirements.lock
# One more than the cores, since tests also wait for servers and leases.
PARALLEL := --numprocesses=$$(($$(getconf _NPROCESSORS_ONLN) + 1)) --maxprocesses=8 --dist=worksteal

# Tests start hundreds of processes, and each would compile the project anew.
unexport PYTHONDONTWRITEBYTECODE

# Installs the package that the target's folder is named for, as its first prerequisite pins it.
define from-conda-forge
	@command -v micromamba >/dev/null || \
		{ echo "micromamba is missing. Install it: it fetches $(notdir $(@D)) from conda-forge." >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels \
		--channel conda-forge "$$(grep '^$(notdir $(@D))=' $<)"
	touch $@
endef

# Installs the packages that the first prerequisite pins, into the target's folder.
define from-npm
	mkdir -p $(@D)
	npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund --loglevel=error \
		$$(sed "s/PLATFORM/$$(node -p 'process.platform + "-" + process.arch')/" $<)
	touch $@
endef

.PHONY: demo test test-slow test-encrypted test-package test-lowest test-faults chaos \
	test-hosts test-openclaw test-real-server lint bench lock

demo: .venv/has-base
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest $(PARALLEL) -m "not slow" $(ARGS)

# The browser, models and SDKs, the examples, the manual's code, long histories, real transcripts.
test-slow: .venv/has-dev
	$(BIN)/pytest $(PARALLEL) -m slow $(ARGS)

# The store's own tests, on stores with a key.
test-encrypted: .venv/has-dev
	$(BIN)/pytest $(PARALLEL) --encrypted -m "not slow" tests/store $(ARGS)

# The sdist, the wheel made from it, and an install of that with no extra.
test-package: .venv/has-dev $(BIN)/uv
	$(BIN)/pytest tests/package $(ARGS)

# `test` and `test-slow` with each dependency at exactly its lower bound, in .venv-lowest.
test-lowest: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-lowest
	grep -oE '[][a-z0-9-]+>=[0-9.]+' pyproject.toml | sed -E 's/(\[.*)?>=/==/' > .venv-lowest/pins
	$(BIN)/uv pip install --quiet --python .venv-lowest --editable '.[dev]' \
		--constraints .venv-lowest/pins --build-constraints .venv-lowest/pins
	.venv-lowest/bin/pytest $(PARALLEL) $(ARGS)

# The fault campaign, short and seeded. It needs PostgreSQL, PgBouncer and strace.
test-faults: .venv/has-dev
	$(BIN)/pytest tests/faults $(ARGS)

# The same at length, on a new seed. It prints what it did.
chaos: .venv/has-dev
	TRANSCRIPT_CHAOS=1 $(BIN)/pytest tests/faults --timeout=1800 -raP $(ARGS)

# Hosts whose packages are not our own extras. It needs micromamba, for Temporal's server.
test-hosts: .venv/has-hosts .hosts-test/temporalio-cli/installed
	$(BIN)/mypy examples/with_temporal.py
	$(BIN)/pytest $(PARALLEL) tests/hosts $(ARGS)

.hosts-test/temporalio-cli/installed: tests/hosts/servers.txt
	$(from-conda-forge)

# A real gateway, on a Node of its own. It needs npm, and 1 GB in .openclaw-test.
test-openclaw: .venv/has-dev .openclaw-test/installed
	$(BIN)/python -m tests.openclaw.offline $(BIN)/pytest tests/openclaw $(ARGS)

.openclaw-test/installed: tests/openclaw/versions.txt
	$(from-npm)

# llama.cpp and Ollama, serving a small model, and the clients in TypeScript.
# It needs micromamba, npm, and 1.3 GB in .real-server-test.
REAL := .real-server-test
test-real-server: $(REAL)/model.gguf $(REAL)/ollama/installed $(REAL)/node/installed .venv/has-dev
	$(BIN)/python -m tests.openclaw.offline $(BIN)/pytest tests/real_server $(ARGS)

# Each server has a prefix of its own, or Ollama loads llama.cpp's libggml and crashes.
$(REAL)/llama.cpp/installed $(REAL)/ollama/installed: $(REAL)/%/installed: tests/real_server/servers.txt
	$(from-conda-forge)

$(REAL)/node/installed: tests/real_server/node.txt
	$(from-npm)

$(REAL)/model.gguf: tests/real_server/convert.py tests/real_server/converter.txt $(REAL)/llama.cpp/installed
	$(PYTHON) -m venv --clear $(REAL)/converter
	$(REAL)/converter/bin/pip install --quiet --disable-pip-version-check -r tests/real_server/converter.txt
	$(REAL)/converter/bin/python $< $@.f32
	$(REAL)/llama.cpp/bin/llama-quantize $@.f32 $@.part Q8_0 1 >$@.log 2>&1 || { cat $@.log; exit 1; }
	mv $@.part $@
	rm -r $@.f32 $@.log $(REAL)/converter

# The Temporal example needs a package that `dev` lacks, so `test-hosts` checks its types.
lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-annotate --custom-compile-command "make lock" --output-file requirements.lock

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(INSTALL) uv

.venv/has-%: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) --editable '.$(if $(filter base,$*),,[$*])'
	touch $@
