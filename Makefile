PYTHON ?= python3
VENV ?= .venv
# The build for the CPU. The default build brings gigabytes of CUDA libraries.
TORCH ?= torch==2.13.0+cpu
NEEDING_TORCH = 'triton>=3.6,<4' 'transformers>=5,<6' 'accelerate>=1.10,<2' 'lightning>=2.5,<3'
.DEFAULT_GOAL := help
.PHONY: help demo test test-quick gpu bench bench-watching bench-stream bench-analyze bench-files bench-past bench-soak bench-kills test-install dashboards lint format clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-15s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

demo: .venv-demo/installed ## Run the daemon and a job that overflows (ARGS="--duration 5")
	.venv-demo/bin/finitewatch demo $(ARGS)

test: $(VENV)/installed ## Run the tests (ARGS=--thorough, or ARGS="tests/metrics/formula -x")
	$(VENV)/bin/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

test-quick: $(VENV)/installed ## Run the unit tests, in under a minute
	$(VENV)/bin/python -m pytest -n 2 --quick $(ARGS)

gpu: ## Run every GPU check and benchmark in PYTHON, which needs finitewatch and PyTorch for the GPU
	PYTHON=$(PYTHON) bash benchmarks/gpu/all.sh

bench: $(VENV)/installed ## Measure one daemon against its targets (ARGS="stages client")
	$(VENV)/bin/python -m benchmarks.scale $(ARGS)

bench-watching: $(VENV)/installed ## Measure a watched step, the early warning, census and nan_to_num
	$(VENV)/bin/python benchmarks/tensors.py
	$(VENV)/bin/python benchmarks/step.py
	$(VENV)/bin/python benchmarks/step.py --modes eager --ways capture hooks detect_anomaly deep --rounds 1 --turns 30
	$(VENV)/bin/python benchmarks/step.py --modes decode decode_inference_mode --steps 4 --turns 75
	$(VENV)/bin/python benchmarks/step.py --modes jax jax_donated --rounds 2 --turns 75
	$(VENV)/bin/python benchmarks/outage.py
	$(VENV)/bin/python benchmarks/growth.py

bench-stream: $(VENV)/installed ## Measure the kernel stream with stand-ins, and the naming of stragglers
	$(VENV)/bin/python benchmarks/stream.py
	$(VENV)/bin/python benchmarks/stragglers.py

bench-analyze: $(VENV)/installed ## Measure analyze with AMD's panels (needs ../shared/captures)
	$(VENV)/bin/python benchmarks/analyze.py ../shared/captures

bench-files: $(VENV)/installed ## Measure reading 200 MB and 2 GB of each profiler's format
	$(VENV)/bin/python benchmarks/large_files.py $(ARGS)

bench-past: $(VENV)/installed ## Measure the list and a search with 100,000 jobs in history
	$(VENV)/bin/python benchmarks/past_jobs.py $(ARGS)

bench-soak: $(VENV)/installed ## Soak the daemon with 10,000 jobs for 10 minutes (ARGS="--seconds 40")
	$(VENV)/bin/python benchmarks/soak.py $(ARGS)

bench-kills: $(VENV)/installed ## Check the counts through 200 kills, with 1 and 2 workers (ARGS="--kills 20")
	$(VENV)/bin/python -m benchmarks.kills $(ARGS)
	$(VENV)/bin/python -m benchmarks.kills --workers 2 $(ARGS)

test-install: ## Install the last commit as the image does, from a wheel and from git
	bash .ci/try-install $(PYTHON)

dashboards: $(VENV)/installed ## Write the Grafana dashboards' JSON from their source in grafana/
	$(VENV)/bin/python -m grafana

lint: $(VENV)/installed ## Check style, types and the layers of imports
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

format: $(VENV)/installed ## Format the code, and fix what ruff can
	$(VENV)/bin/ruff format .
	$(VENV)/bin/ruff check --fix .

clean: ## Remove the virtual environments
	rm -rf $(VENV) .venv-demo

# Installs the checkout with EXTRAS. The last line compiles it as a wheel's install would:
# under PYTHONDONTWRITEBYTECODE, every process would otherwise compile it again.
define install
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11+ is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.$(EXTRAS)'
	$(@D)/bin/python -m compileall -q finitewatch
endef

.venv-demo/installed: pyproject.toml
	$(install)
	@touch $@

$(VENV)/installed: EXTRAS = [test,lint]
$(VENV)/installed: pyproject.toml $(wildcard finitewatch/agent/kernels/stream/native/*)
	$(install)
	$(@D)/bin/python -m pip install --quiet '$(TORCH)' $(NEEDING_TORCH) || \
		echo "pip found no $(TORCH), so the tests that need PyTorch will skip. See CONTRIBUTING.md."
	@touch $@
