PYTHON ?= python3
.DEFAULT_GOAL := help
.PHONY: help demo test gpu bench bench-watching bench-analyze bench-soak test-install dashboards lint format clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-15s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

demo: .venv-demo/installed ## Run the daemon and a job that overflows (ARGS="--duration 5")
	.venv-demo/bin/finitewatch demo $(ARGS)

test: .venv/installed ## Run the tests (ARGS="tests/metrics/formula -x")
	.venv/bin/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

gpu: ## Run every GPU check and benchmark in PYTHON, which needs finitewatch and PyTorch for the GPU
	PYTHON=$(PYTHON) bash benchmarks/gpu/all.sh

bench: .venv/installed ## Measure one daemon against its targets (ARGS="stages client")
	.venv/bin/python -m benchmarks.scale $(ARGS)

bench-watching: .venv/installed ## Measure the cost of a watched step, census and nan_to_num
	.venv/bin/python benchmarks/tensors.py
	.venv/bin/python benchmarks/step.py
	.venv/bin/python benchmarks/step.py --modes eager --ways capture hooks detect_anomaly deep --rounds 2 --turns 20
	.venv/bin/python benchmarks/outage.py

bench-analyze: .venv/installed ## Measure analyze with AMD's panels (needs ../shared/captures)
	.venv/bin/python benchmarks/analyze.py ../shared/captures

bench-soak: .venv/installed ## Soak the daemon with 10,000 jobs for 10 minutes (ARGS="--seconds 40")
	.venv/bin/python benchmarks/soak.py $(ARGS)

test-install: ## Install the last commit from a wheel and from git, and run each demo
	bash .ci/try-install $(PYTHON)

dashboards: .venv/installed ## Write the Grafana dashboards' JSON from their source in grafana/
	.venv/bin/python -m grafana

lint: .venv/installed ## Check style, types and the layers of imports
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

format: .venv/installed ## Format the code, and fix what ruff can
	.venv/bin/ruff format .
	.venv/bin/ruff check --fix .

clean: ## Remove the virtual environments
	rm -rf .venv .venv-demo

.venv/installed: EXTRAS = [test,lint]
%/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11+ is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --editable '.$(EXTRAS)'
	@# As a wheel's install does. Under PYTHONDONTWRITEBYTECODE each process would compile it anew.
	$*/bin/python -m compileall -q finitewatch
	@touch $@
