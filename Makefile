# Each target installs what it needs: Debian packages with apt-get, Python packages into .venv.
PYTHON ?= python3
LIB ?= libsodium.so
HARDEN_WITH ?= isolate,wipe_heap
BIN := .venv/bin
RUNTIME := patches/zeroize_patches/runtime
C_FILES := $(wildcard $(RUNTIME)/*.[ch] $(RUNTIME)/*/*.[ch])
# Installing compiles the C.
INSTALL_INPUTS := pyproject.toml hatch_build.py $(RUNTIME)/build.py $(C_FILES) $(wildcard $(RUNTIME)/*/*.S $(RUNTIME)/*/*.toml)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

debian = dpkg-query -W -f='$${db:Status-Status}\n' $(1) 2>&1 | grep -qvx installed || exit 0; \
	$(SUDO) apt-get update -qq && \
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(1) >/dev/null

.PHONY: harden demo test test-slow test-harden-with lint corpus benchmark sweep liboqs test-packages

harden: .venv/installed
	@$(if $(filter libsodium.so,$(LIB)),$(call debian,libsodium23))
	$(BIN)/zeroize-rewrite $(LIB)

demo: .venv/installed
	$(BIN)/zeroize-rewrite demo

test: lint test-packages
	$(BIN)/pytest -q -n 2 $(PYTEST_FLAGS)

test-slow: .venv/dev test-packages
	$(BIN)/pytest -q -n 2 -m slow $(PYTEST_FLAGS)

# The tests of behaviour and residue again, with other options.
test-harden-with: .venv/dev test-packages
	$(BIN)/pytest -q -n 2 --harden-with $(HARDEN_WITH) $(PYTEST_FLAGS) tests/core/test_elf_tools.py \
		tests/core/test_executables.py $(patsubst %,tests/patches/wiping/test_%.py,\
		conventions generated libsodium mixed_control_flow own_stack signals strategies toolchains tracking)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/clang-tidy --quiet $(filter %.c,$(C_FILES)) -- -D_GNU_SOURCE -std=c17 -ffreestanding -I$(RUNTIME)

corpus benchmark sweep: .venv/dev test-packages
	$(BIN)/python -m tools.$@ $(ARGS)

liboqs: .venv/dev test-packages
	@$(call debian,cmake ninja-build)
	$(BIN)/python -m tools.$@

test-packages:
	@$(call debian,$(shell grep -v '^#' tests/debian-packages.txt))

$(BIN)/pip:
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { $(call debian,python3-venv); }
	$(PYTHON) -m venv .venv

.venv/installed: $(INSTALL_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	@touch $@

.venv/dev: $(INSTALL_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.[dev]'
	@touch .venv/installed $@
