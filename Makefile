# The short way in. Each target installs what it needs and says so; CMake does the rest.
BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
# Without these, ccache passes over whatever uses a precompiled header.
export CCACHE_SLOPPINESS := pch_defines,time_macros
# With these, it need not read that header again for each file, nor preprocess a file that it then compiles.
export CCACHE_INODECACHE := 1
export CCACHE_DEPEND := 1
export COTAN := $(abspath $(BUILD))/bin/cotan
# `make test DEVICE=gpu` tests that device alone, its slow cases too, and fails where it is missing.
export COTAN_TEST_DEVICE := $(DEVICE)
CONFIGURE = cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER_LAUNCHER=$$(command -v ccache)

.PHONY: run-cpp-tests run-python-tests
.PHONY: command everything demo install test test-models test-packages test-cards test-emulated test-threads sanitize fuzz lint bench clean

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

# The C++ tests are mostly one process, so the Python tests run beside them.
test: everything
	@$(MAKE) --no-print-directory --jobs 2 run-cpp-tests run-python-tests

run-cpp-tests:
	ctest --test-dir $(BUILD) --verbose --parallel $(JOBS)

run-python-tests:
	.venv/test/bin/pytest tests/python tests/compatibility tests/packaging -m 'not rebuilds' --numprocesses $(JOBS) --dist loadfile

test-models: everything
	@tools/setup peers optimum
	.venv/peers/bin/pytest tests/models

test-packages: everything
	.venv/test/bin/pytest tests/packaging -m rebuilds

# Assembles every CUDA kernel for each generation of cards. It needs NVRTC, and no card.
test-cards: everything
	$(BUILD)/bin/cotan_tests --gtest_also_run_disabled_tests --gtest_filter='CudaOtherCards.*:Cards/CudaKernelsFor.*'

# The kernels for narrow weights and for generating, on the instruction sets that this machine may lack: AVX-512 VNNI, and Arm's dot product.
EMULATED_TESTS ?= IntegerKernels.*:StridedGemm.*:GenerationKernels.*:QuantizedProduct*:CodePanels*:RowDecoder*:DecodedProduct*:StoredWeights.*-*LargeProducts*:*EverySixteenBit*
ARM = $(abspath $(BUILD))-arm
test-emulated: everything
	@tools/setup emulate
	COTAN_TEST_DEVICE=cpu tools/on-ice-lake $(BUILD)/bin/cotan_tests --gtest_brief=1 --gtest_filter='$(EMULATED_TESTS)'
	tools/arm-libraries $(ARM)/root
	CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ $(CONFIGURE) -B $(ARM) -DCMAKE_SYSTEM_NAME=Linux \
	  -DCMAKE_PREFIX_PATH=$(ARM)/root/usr -DCOTAN_BUILD_TESTS=ON -DCOTAN_BUILD_MLX=OFF -DCOTAN_BUILD_COMMAND=OFF
	cmake --build $(ARM) -j $(JOBS) --target cotan_kernel_tests
	qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1 $(ARM)/bin/cotan_kernel_tests --gtest_brief=1 \
	  --gtest_filter='$(EMULATED_TESTS)'

# These three build with Clang, in folders of their own. $(1) is the folder's ending, $(2) the sanitizers, $(3) the
# optimisation and $(4) the target.
define build_sanitized
	@tools/setup build test sanitize
	CC=clang-19 CXX=clang++-19 $(CONFIGURE) -B $(BUILD)-$(1) -DCOTAN_BUILD_TESTS=ON -DCOTAN_BUILD_MLX=OFF \
	  -DCOTAN_SANITIZE=$(2) -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=$(3)
	cmake --build $(BUILD)-$(1) -j $(JOBS) --target $(4)
endef
ADDRESS = address,undefined,fuzzer-no-link

# ThreadSanitizer cannot start threads in a forked child, so the test of that is left out.
test-threads:
	$(call build_sanitized,thread,thread,-O0,cotan_tests)
	COTAN_TEST_DEVICE=cpu $(BUILD)-thread/bin/cotan_tests --gtest_brief=1 \
	  --gtest_filter='*Thread*:Workers.*:RunSharded.*-*AfterFork'

sanitize: test-threads
	$(call build_sanitized,address,$(ADDRESS),-O1,cotan_tests)
	COTAN_TEST_DEVICE=$(or $(DEVICE),cpu) $(BUILD)-address/bin/cotan_tests --gtest_brief=1

# What fails is left in the folder with the corpus, as TARGET-crash-HASH and the like.
FUZZ_TARGETS ?= npy npz strings safetensors gguf checkpoint onnx compile picture folder decoder description onnx_decoder adapter table tokenizer chat
FUZZ_SECONDS ?= 600
fuzz: everything
	$(call build_sanitized,address,$(ADDRESS),-O1,cotan_fuzz)
	PYTHONPATH=$(BUILD)/python .venv/test/bin/python tests/fuzz/seeds.py $(BUILD)-address/corpus
	cd $(BUILD)-address/corpus && printf '%s\n' $(FUZZ_TARGETS) | xargs -P $(JOBS) -I {} env COTAN_FUZZ_TARGET={} \
	  ../bin/cotan_fuzz {} -max_total_time=$(FUZZ_SECONDS) -timeout=20 -max_len=8192 -artifact_prefix={}- -verbosity=0 \
	  -print_final_stats=1

NEW_LENGTHS = PYTHONPATH=$(BUILD)/python:tools .venv/peers/bin/python
# With an NVIDIA GPU, a plain `make bench` adds its table. DEVICE=cuda gives that one alone.
bench: everything
	@tools/setup peers optimum
	$(CONFIGURE)
	cmake --build $(BUILD) -j $(JOBS)
ifneq ($(DEVICE),cuda)
	.venv/peers/bin/python bench/run.py --build $(BUILD) $(ARGS)
	$(if $(ARGS),,$(NEW_LENGTHS) bench/compiling.py)
	$(if $(ARGS),,$(NEW_LENGTHS) bench/classical.py)
	$(if $(ARGS),,$(NEW_LENGTHS) bench/science.py)
	$(if $(ARGS),,for model in piper kokoro kokoro-int8; do $(NEW_LENGTHS) bench/computed_shapes.py $$model 10 20 60 120; done)
	$(if $(ARGS),,$(NEW_LENGTHS) bench/computed_shapes.py detector 280 301 333 400)
	$(if $(ARGS),,for model in t5 whisper; do $(NEW_LENGTHS) bench/merged_decoders.py $$model 8 16 32 64; done)
endif
ifneq ($(if $(DEVICE)$(ARGS),$(filter cuda,$(DEVICE)),$(shell nvidia-smi -L 2>/dev/null | grep ^GPU)),)
	.venv/peers/bin/python bench/gpu/compare.py --build $(BUILD) $(ARGS)
	$(if $(ARGS),,.venv/peers/bin/python bench/gpu/generation.py --build $(BUILD))
	$(if $(ARGS),,.venv/peers/bin/python bench/gpu/tuning.py --build $(BUILD))
	$(if $(ARGS),,.venv/peers/bin/python bench/gpu/attention.py --build $(BUILD))
	$(if $(ARGS),,.venv/peers/bin/python bench/gpu/calls.py --build $(BUILD))
	$(if $(ARGS),,.venv/peers/bin/python bench/gpu/numerics.py --build $(BUILD))
	$(if $(ARGS),,$(BUILD)/bin/cotan_bench_gpu_blocks)
endif

lint:
	@tools/setup build test lint
	$(CONFIGURE) -DCOTAN_BUILD_TESTS=ON
	tools/lint --build $(BUILD)

clean:
	rm -rf $(BUILD) $(BUILD)-arm $(BUILD)-address $(BUILD)-thread
