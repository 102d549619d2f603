# Each target sets up what it needs in .venv, the first time and whenever pyproject.toml changes.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
VENV ?= .venv
# The system's Python comes first: it is built with profile-guided optimisation, and pyenv's by default is not.
PYTHON ?= $(shell for python in /usr/bin/python3 python3 python3.12 python3.11; do \
	$$python -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)

# CUDA 13 needs driver 580. With no driver this is empty, and the server runs on the CPU.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk -F. 'NR == 1 && /^[0-9]/ { print ($$1 >= 580 ? "cuda13" : "cuda12") }')
# The emulator runs what NVRTC compiles, so it needs a CUDA extra even where there is no card.
COMPILER := $(or $(CUDA),cuda12)
SERVER := $(if $(findstring emulator,$(ARGS)),$(COMPILER),$(or $(CUDA),base))

.PHONY: serve test test-all builds fuzz lint gpu-check deploy-check

serve: $(VENV)/has-$(SERVER)
	@exec $(VENV)/bin/nybble serve "$(MODEL)" $(ARGS)

test: $(VENV)/has-$(COMPILER) $(VENV)/has-test $(VENV)/has-ray
	$(VENV)/bin/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(MARKERS) $(ARGS)

test-all: MARKERS = -m ""
test-all: test

# After a change to a kernel. CI repeats only the builds that this has not recorded. It uses every core.
builds: $(VENV)/has-$(COMPILER) $(VENV)/has-test
	$(VENV)/bin/pytest tests/gpu/cuda/test_builds.py -m builds --build-record write $(ARGS)

# ARGS=--help lists the targets and the options.
fuzz: $(VENV)/has-test
	cd tests && $(abspath $(VENV))/bin/python -m fuzz $(ARGS)

# On a card, the benchmarks' peers get an environment of their own. PEERS=python3 takes a torch that is there.
PEERS ?= $(VENV)/peers/bin/python
ON_A_CARD := $(if $(CUDA),$(VENV)/has-$(subst cuda,cublas,$(CUDA)) $(filter $(VENV)/peers/%,$(PEERS)))

gpu-check: $(VENV)/has-$(COMPILER) $(VENV)/has-plot $(ON_A_CARD)
	$(if $(CUDA),NYBBLE_PEER_PYTHON=$(PEERS)) $(VENV)/bin/nybble gpu-check $(ARGS)

# As root, with Buildah, bubblewrap, Compose and npx. ARGS=cpu builds one variant.
deploy-check: $(VENV)/has-base
	$(VENV)/bin/pip install --quiet kubernetes-validate
	PATH="$(abspath $(VENV))/bin:$$PATH" deploy/check/validate.sh
	$(VENV)/bin/python deploy/check/image.py $(ARGS)

# From 2.11, torch's default wheel needs the driver for CUDA 13.
$(VENV)/peers/bin/python: | $(VENV)/bin/pip
	@echo "Installing the benchmarks' peers, torch and transformers, in $(VENV)/peers"
	@$(PYTHON) -m venv $(VENV)/peers
	@$(VENV)/peers/bin/pip install --quiet "torch$(if $(filter cuda12,$(CUDA)),<2.11)" transformers \
		|| (rm -rf $(VENV)/peers; exit 1)

# mypy needs the folders under one package, as they are once installed.
lint: $(VENV)/has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	rm -rf build
	$(VENV)/bin/pip install --quiet --no-deps --target build/typed .
	$(VENV)/bin/mypy --strict build/typed/nybble

$(VENV)/bin/pip:
	$(or $(PYTHON),$(error nybble needs Python 3.11 or newer, with venv: install it, or name it with PYTHON=)) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing nybble ($*) in $(VENV)"
	@$(VENV)/bin/pip install --quiet --editable ".$(if $(filter-out base,$*),[$*])"
	@touch $@
