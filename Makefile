# ARGS goes to the command, as in: make train ARGS="-i notes.txt -e d6 -x 500"
PYTHON := .venv/bin/python
ATTENTIONS := softmax relu
SEEDS := 1 2
OUT := runs/compare
CUDA := $(wildcard kernels/src/*.cu kernels/src/*/*.cu kernels/src/*/*.cuh tests/sim/*.h tests/sim/*.c*)

.PHONY: train test lint format bench compare

train: .venv/installed
	$(PYTHON) train.py $(if $(filter --attention%,$(ARGS)),,-r 1) $(ARGS)

test: .venv/installed-dev
	$(PYTHON) -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/installed-dev
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	.venv/bin/clang-format --dry-run --Werror $(CUDA)
	$(PYTHON) -m mypy

format: .venv/installed-dev
	$(PYTHON) -m ruff format .
	.venv/bin/clang-format -i $(CUDA)

bench: .venv/installed-dev
	$(PYTHON) -m tests.bench $(ARGS)

# Each of ATTENTIONS is a name or a formula, which flags of its own may follow. A folder takes the
# name, or else a checksum. -y 1 makes a second call pick up where the first stopped.
compare: .venv/installed
	set --; \
	for seed in $(SEEDS); do for entry in $(ATTENTIONS); do \
	    attention=$${entry%% --*}; flags=$${entry#"$$attention"}; name=$$entry; \
	    case $$entry in *[!a-z0-9]*) name=attention$$(echo "$$entry" | cksum | cut -d' ' -f1);; esac; \
	    if [ "$$attention" = relu ]; then flags="$(RELU_ARGS) $$flags"; fi; \
	    set -- "$$@" "$(OUT)/$$name-$$seed"; \
	    $(PYTHON) train.py -s 0 $(ARGS) --attention "$$attention" $$flags --seed $$seed \
	        -y 1 -o "$(OUT)/$$name-$$seed" || exit; \
	done; done; \
	$(PYTHON) train.py compare "$$@" -o "$(OUT)/compare.png"

$(PYTHON):
	python3 -m venv .venv

.venv/installed: pyproject.toml | $(PYTHON)
	$(PYTHON) -m pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(PYTHON)
	$(PYTHON) -m pip install -e ".[dev]"
	touch $@ .venv/installed
