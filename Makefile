# Every target sets up what it needs in a virtual environment of its own, .venv.
# `make test VENV=` uses the Python on the PATH instead, with the extension built in place.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
comma := ,
C_TESTS = $(MAKE) --no-print-directory -f tests/c/Makefile -j$(JOBS) --keep-going \
          $(if $(filter output-sync,$(.FEATURES)),--output-sync)

# These libraries report usage to their makers unless told otherwise.
export ORT_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: help demo demo-model test test-python test-c test-neon test-avx512-emulated test-models lint generated format clean
.PHONY: bench bench-tuned bench-precision bench-decoding bench-architectures
.PHONY: install notebooks test-package sanitize sanitize-address sanitize-thread fuzz random-graphs release-check

help:
	@grep -E '^[a-z-]+:.*## ' Makefile | awk -F ':.*## ' '{ printf "make %-12s %s\n", $$1, $$2 }'

ifeq ($(VENV),)
BIN :=
export PYTHONPATH := $(CURDIR)/python
needs = in-place
.PHONY: in-place
in-place:
	python setup.py -q build_ext -i
else
BIN := $(VENV)/bin/
unexport PYTHONPATH
# $(call needs,EXTRA) is the installed package and the dependencies of that extra.
needs = $(VENV)/.tolva $(1:%=$(VENV)/.extra-%)

$(BIN)python:
	$(PYTHON) -m venv $(VENV)

# A real installation, not an editable one, so that a file missing from the package shows.
$(VENV)/.tolva: pyproject.toml setup.py $(shell find csrc python -type f ! -name '*.pyc' ! -name '*.so') | $(BIN)python
	rm -rf build/lib.*
	$(BIN)python -m pip install --quiet .
	@touch $@

# By name, so that pip takes the installed package and does not build it again.
$(VENV)/.extra-%: pyproject.toml | $(VENV)/.tolva
	$(BIN)python -m pip install --quiet "tolva[$*]"
	@touch $@
endif

install: ## the C libraries, their headers and a pkg-config file, into PREFIX=/usr/local; needs no Python
	@$(MAKE) --no-print-directory -f csrc/Makefile -j$(JOBS) install

demo: $(call needs) ## classify a few digits; MODEL=any.onnx runs that model on random input
	@$(BIN)python -m tolva.demo $(if $(MODEL),"$(MODEL)")

demo-model: $(call needs) ## train the demo's classifier again
	"$$($(BIN)python -c 'from benchmarks.models.sources import *; print(export_python())')" -m benchmarks.models.export.digits

test: test-python test-c ## the Python tests and the C tests

release-check: ## what CI leaves out, since it is slow and rarely breaks; installs the tools that it lacks
	.ci/run release

test-python: $(call needs,test) ## pytest alone; ARGS="-k conv" goes to it
	$(BIN)python -m pytest $(ARGS)

test-c: ## the C tests alone; ONLY=base picks some, SANITIZE=address,undefined checks more
	@$(C_TESTS)

test-neon: ## the C tests for 64-bit Arm, cross-compiled and run under QEMU
	@$(C_TESTS) CC=aarch64-linux-gnu-gcc AR=aarch64-linux-gnu-ar LDFLAGS=-static RUNNER=qemu-aarch64

test-avx512-emulated: ## the microkernels' C tests on AVX-512 and AVX-VNNI, emulated with AVX2
	@$(C_TESTS) EMULATED=avx512 ONLY=$(or $(ONLY),cpu/)

# $(call sanitized,NAME,SANITIZERS,LIBRARY) builds a copy of the package, and starts a pytest that uses it. The
# oracles throw C++ exceptions, which a sanitizer can follow only if their runtime is there from the start.
sanitized = $(C_TESTS) SANITIZE=$(2) PYTHON=$(BIN)python PACKAGE=build/sanitize/$(1) package && \
            PYTHONPATH=$(CURDIR)/build/sanitize/$(1) setarch --addr-no-randomize \
            env SANITIZE=$(2) LD_PRELOAD="$$($(CC) -print-file-name=$(3)) $$($(CC) -print-file-name=libstdc++.so.6)" \
            $(BIN)python -m pytest --capture=sys -m "not all_models and not measures_memory and not switches_greenlets"

sanitize: sanitize-address sanitize-thread ## the tests under ASan and UBSan, and those of threads under TSan

# These spend their time in other programs: compilers, OpenCL drivers, installers and other engines.
UNSANITIZED := devices integrations models test_docs.py test_folders.py test_kernel_tables.py test_package.py

sanitize-address: export ASAN_OPTIONS := allocator_may_return_null=1:malloc_context_size=8
sanitize-address: export UBSAN_OPTIONS := print_stacktrace=1
sanitize-address: $(call needs,test)
	@$(C_TESTS) SANITIZE=address,undefined
	@ASAN_OPTIONS=$$ASAN_OPTIONS:detect_leaks=0; $(call sanitized,address,address$(comma)undefined,libasan.so) \
	  $(addprefix --ignore=tests/,$(UNSANITIZED)) $(ARGS)

# TSan cannot follow a forked child that starts threads. Those tests run under ASan.
sanitize-thread: export TSAN_OPTIONS := halt_on_error=1:die_after_fork=0:allocator_may_return_null=1
sanitize-thread: $(call needs,test)
	@$(C_TESTS) SANITIZE=thread ONLY=threads RUNNER="setarch --addr-no-randomize"
	@$(call sanitized,thread,thread,libtsan.so) tests/runtime/test_concurrency.py tests/robustness/test_soak.py \
	  -k "not forked_child"

fuzz: build/fuzz/seeds ## run each fuzzer for SECONDS=20; TARGETS="onnx container config model" picks some
	@$(MAKE) --no-print-directory -f tests/fuzz/Makefile -j$(JOBS) --keep-going fuzz

build/fuzz/seeds: | $(call needs,test)
	$(BIN)python -m pytest -q -p tests.fuzz.seeds --seeds $@ tests/conformance tests/cpu tests/formats tests/ops tests/passes

random-graphs: $(call needs,test) ## check 3,000 random graphs and 100 large ones, or what ARGS="--count 50000" asks for
	$(BIN)python -m tests.random_graphs $(or $(ARGS),--count 3000 --opencl-every 500)
	$(if $(ARGS),,$(BIN)python -m tests.random_graphs --first 1000000 --count 100)

notebooks: $(call needs,notebooks) ## execute the notebooks; downloads 600 MB of models
	$(BIN)python -m pytest --nbmake --nbmake-timeout=600 notebooks $(ARGS)

test-package: $(call needs,package) ## build dist/, audit it, and install it into clean environments
	PATH="$(if $(VENV),$(abspath $(BIN)):)$$PATH" .ci/package.sh $(ARGS)

test-models: $(call needs,test models) ## real models against ONNX Runtime; downloads and exports several gigabytes
	$(BIN)python -m pytest tests/models -m "" $(ARGS)

bench: $(call needs,test models bench) ## time tolva beside other engines; ARGS="--case resnet18" goes to it
	$(BIN)python -m benchmarks $(ARGS)

bench-tuned: $(call needs,test models bench) ## time tuned models beside other engines at any precision within the same error
	$(BIN)python -m benchmarks.suites.tuned $(ARGS)

bench-precision: $(call needs,test models bench) ## the speed, file size and error of each precision and form of weights
	$(BIN)python -m benchmarks.suites.precision $(ARGS)

bench-decoding: $(call needs,test bench-decoding) ## time text generation beside llama.cpp and onnxruntime-genai, with perplexities
	$(BIN)python -m benchmarks.suites.decoding $(ARGS)

bench-architectures: $(call needs,test models bench) ## time convolutional networks, and then transformers, of other kinds
	for cases in $$($(BIN)python -m benchmarks.models.architectures); do $(BIN)python -m benchmarks --case $$cases $(ARGS) || exit; done

C_FILES = $(shell find csrc tests benchmarks -name '*.[ch]')

lint: $(call needs,lint) ## ruff, mypy, clang-format and clang-tidy
	$(BIN)ruff check .
	$(BIN)ruff format --check .
	$(BIN)mypy
	$(BIN)python tools/generate.py --check
	@$(BIN)clang-format --dry-run --Werror $(C_FILES)
	$(BIN)python .ci/tidy.py

generated: $(call needs) ## rewrite ops.pyi and docs/operators.md from the operators' prototypes
	$(BIN)python tools/generate.py

format: $(call needs,lint) ## rewrite Python and C in the project's format
	$(BIN)ruff format .
	@$(BIN)clang-format -i $(C_FILES)

clean: ## remove what was built, but not the environment or the cached models
	rm -rf build dist python/*.egg-info python/tolva/*.so
