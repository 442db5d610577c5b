PYTHON ?= python3
EXTRAS ?= dev
BIN := .venv/bin

.PHONY: run test test-slurm lint wheel

run: .venv/installed
	$(BIN)/ksse $(ARGS)

# Two workers share the cores, so idle threads must sleep, not spin.
test: .venv/installed
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

# As root, after: apt-get install --no-install-recommends slurmctld slurmd slurm-client munge
test-slurm: .venv/installed
	$(BIN)/pytest -q -rs -m slurm tests/runs/test_slurm.py $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: .venv/installed
	.ci/check-wheel $(BIN)/python

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
