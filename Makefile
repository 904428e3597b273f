PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-system test-gpu lint docs bench bench-growth coverage gate-rates claim-rates known-answers judge study

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/refusal-bench audit ibm-granite/granite-4.0-350m --effort quick

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test-system: $(INSTALLED)
	$(BIN)/pytest -m system

test-gpu: $(INSTALLED)
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA device. Install a build of torch for your driver.")'
	$(BIN)/pytest -m gpu
	$(BIN)/python -m tools.speed --device cuda

bench: $(INSTALLED)
	$(BIN)/python -m tools.speed

bench-growth: $(INSTALLED)
	$(BIN)/python -m tools.speed.growth

coverage: $(INSTALLED)
	$(BIN)/python -m tools.coverage

gate-rates: $(INSTALLED)
	$(BIN)/python -m tools.gate_rates

claim-rates: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m tools.claim_rates

known-answers: $(INSTALLED)
	$(BIN)/python -m tools.known_answers

study: $(INSTALLED)
	$(BIN)/python -m tools.study

judge: $(INSTALLED)
	$(BIN)/python -m tools.judge

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/mkdocs build
