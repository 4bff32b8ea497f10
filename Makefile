PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: demo check test bench lint proto client dashboards docs clean

demo: .venv/.installed
	@$(BIN)/phalanx demo

# The quick loop leaves out the tests that start daemons, jobs or servers, and most of the simulation's seeds.
SLOW := live slurm frameworks job deploy replay compatibility/test_stored.py scheduler/test_store.py \
	agent/test_stalls.py agent/test_diagnose.py agent/test_burn_in.py agent/test_link.py
check: .venv/.installed-test lint
	$(BIN)/pytest -q -n 2 --dist worksteal $(SLOW:%=--ignore=tests/%) -k 'not test_seeds or [0] or [25]' $(ARGS)

# The tests start Python a thousand times, and it may not be allowed to keep bytecode by itself.
# Many of them wait for processes, so it takes three workers to fill two cores.
test: .venv/.installed-test
	@$(BIN)/python -m compileall -q proto common slurm scheduler agent client tools
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

# As root, for Slurm and HyperQueue. ARGS may name rows, or be --help.
bench: .venv/.installed-bench
	@$(BIN)/python -m benchmarks.peers $(ARGS)

lint: .venv/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Generated code refuses a runtime older than its generator, so the generator is kept old, and apart.
proto: .venv-proto/.installed
	PATH="$(CURDIR)/.venv-proto/bin:$$PATH" python -m grpc_tools.protoc -I proto \
		--python_out=proto --grpc_python_out=proto --mypy_out=quiet:proto --mypy_grpc_out=quiet:proto \
		proto/phalanx_proto/v1/*.proto

client: .venv/.installed-test .venv/.installed-lint
	$(BIN)/python client/generate.py
	$(BIN)/ruff check --quiet --fix --select I client/phalanx/client.py
	$(BIN)/ruff format --quiet client/phalanx/client.py

dashboards: .venv/.installed-test
	$(BIN)/python -m deploy.grafana.generate

docs: .venv/.installed-test
	$(BIN)/python -m docs.generate

clean:
	rm -rf .venv .venv-proto dist

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Phalanx needs Python 3.11 or later: try make PYTHON=python3.11")'
	@echo "Installing Phalanx into .venv ..."
	@$(PYTHON) -m venv .venv
	@$(BIN)/python $(INSTALL) --editable .
	@touch $@

.venv/.installed-%: .venv/.installed
	$(BIN)/python $(INSTALL) --editable '.[$*]'
	@touch $@

.venv-proto/.installed:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/python $(INSTALL) grpcio-tools==1.71.0 mypy-protobuf==3.6.0
	@touch $@
