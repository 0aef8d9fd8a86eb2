# Each target sets up what it needs, under .venv/ and .build/.
PYTHON ?= python3
TASK ?= Read LICENSE. Who holds the copyright, and from which year?
MODEL ?=

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest
WITH_SERVERS := PATH="$(CURDIR)/.build/node/node_modules/.bin:$$PATH:$(CURDIR)/.build/servers/bin:$(CURDIR)/.build/atlassian/bin"
COMPILE := uv pip compile --quiet --upgrade --universal --python-version 3.15 --no-annotate --custom-compile-command 'make lock-servers'

# Handed over as typed: neither make nor the shell expands them.
export DOORKEEP_TASK := $(value TASK)
export DOORKEEP_MODEL := $(or $(value MODEL),local)
unexport TASK MODEL PYTHONDONTWRITEBYTECODE

.PHONY: run test lint test-extras test-install test-servers test-browser test-cluster test-model soak bench schema lock-servers clean

run: $(if $(filter local local/%,$(DOORKEEP_MODEL)),.venv/local.done,.venv/base.done)
	@$(BIN)/doorkeep run $(if $(MODEL),,--config config/read-only.yaml) --model "$$DOORKEEP_MODEL" -- "$$DOORKEEP_TASK"

test: .venv/test.done .venv/otel.done
	$(PYTEST) -n 4

lint: .venv/lint.done .venv/local.done .venv/web.done .venv/otel.done .venv/cluster.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that `test` skips where an extra is missing.
test-extras: .venv/test.done .venv/local.done .venv/web.done
	$(PYTEST) -n 2 tests/models/local tests/servers/test_web.py tests/trust/test_examples.py

test-install: .venv/test.done .build/servers/done
	$(WITH_SERVERS) $(PYTEST) -n 2 -m install

# Needs Node.js 26 or later, git, and on Linux bubblewrap.
test-servers: .venv/test.done .venv/web.done .build/node/done .build/servers/done .build/atlassian/done
	$(WITH_SERVERS) $(PYTEST) -n 2 -m real_servers

test-browser: .venv/test.done .venv/browser.done
	$(PYTEST) -m real_browser

test-cluster: .venv/test.done .venv/cluster.done
	$(PYTEST) -n 2 -m 'real_cluster and not soak'

# Downloads the embedded model once.
test-model: .venv/test.done .venv/local.done .build/node/done .build/servers/done
	$(WITH_SERVERS) $(PYTEST) -m real_model

soak: .venv/test.done .venv/cluster.done
	$(PYTEST) -m soak

bench: .venv/base.done
	$(BIN)/python benchmarks/bench_peers.py

schema: .venv/base.done
	$(BIN)/python tests/docs/config_schema.py > docs/doorkeep.schema.json

# Updates the public servers' lock files to the latest releases that tests/real/*.in and package.json allow. Needs uv.
lock-servers:
	$(COMPILE) tests/real/requirements.in --output-file tests/real/requirements.txt
	$(COMPILE) tests/real/atlassian.in --output-file tests/real/atlassian.txt
	cd tests/real && npm update --package-lock-only --omit-lockfile-registry-resolved --ignore-scripts --no-audit --no-fund

clean:
	rm -rf .venv .build

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "doorkeep needs Python 3.15 or later. Install it, then run: make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv

.venv/base.done: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/%.done: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	@touch $@

.build/node/done: tests/real/package.json tests/real/package-lock.json
	@node -e 'process.exit(+(parseInt(process.versions.node) < 26))' || { echo "The public test servers need Node.js 26 or later on PATH." >&2; exit 1; }
	mkdir -p $(@D) && cp $^ $(@D)
	cd $(@D) && npm ci --ignore-scripts --no-audit --no-fund
	@touch $@

.build/servers/done: tests/real/requirements.txt
.build/atlassian/done: tests/real/atlassian.txt
# With --no-deps, pip installs no version that the lock file does not name.
.build/servers/done .build/atlassian/done: | $(BIN)/python
	$(BIN)/python -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --requirement $<
	@touch $@
