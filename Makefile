# The short way in. Each target installs what it needs and says so; CMake does the rest.
BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
export COTAN := $(abspath $(BUILD))/bin/cotan
# `make test DEVICE=gpu` tests that device alone, its slow cases too, and fails where it is missing.
export COTAN_TEST_DEVICE := $(DEVICE)
CONFIGURE = cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER_LAUNCHER=$$(command -v ccache)

.PHONY: command everything demo install test test-models test-packages lint bench clean

command:
	@tools/setup build
	$(CONFIGURE)
	cmake --build $(BUILD) -j $(JOBS) --target cotan_cli

everything:
	@tools/setup build test
	$(CONFIGURE) -DCOTAN_BUILD_TESTS=ON
	cmake --build $(BUILD) -j $(JOBS)

demo: command
	$(COTAN) demo

install: command
	cmake --install $(BUILD) --prefix $(PREFIX)

test: everything
	$(BUILD)/bin/cotan_tests --gtest_brief=1
	ctest --test-dir $(BUILD) --output-on-failure --exclude-regex '^cotan_tests$$'
	.venv/test/bin/pytest tests/python tests/packaging -m 'not rebuilds'

test-models: everything
	@tools/setup peers
	.venv/peers/bin/pytest tests/models

test-packages: everything
	.venv/test/bin/pytest tests/packaging -m rebuilds

# With an NVIDIA GPU, a plain `make bench` adds its table. DEVICE=cuda gives that one alone.
bench: everything
	@tools/setup peers
	$(CONFIGURE)
	cmake --build $(BUILD) -j $(JOBS)
ifneq ($(DEVICE),cuda)
	.venv/peers/bin/python bench/run.py --build $(BUILD) $(ARGS)
endif
ifneq ($(if $(DEVICE)$(ARGS),$(filter cuda,$(DEVICE)),$(shell nvidia-smi -L 2>/dev/null | grep ^GPU)),)
	.venv/peers/bin/python bench/gpu/compare.py --build $(BUILD) $(ARGS)
endif

lint:
	@tools/setup build test lint
	$(CONFIGURE) -DCOTAN_BUILD_TESTS=ON
	tools/lint --build $(BUILD)

clean:
	rm -rf $(BUILD)
