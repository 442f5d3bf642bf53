# Builds the fuzzers with clang, and runs each for SECONDS. Call it from the repository's root, as `make fuzz` does.
#
# What they learn stays in build/fuzz/corpus. An input that fails is written to build/fuzz/found, and a fuzzer that
# is given its path repeats the failure.

override CC := $(or $(FUZZ_CC),clang)
override SANITIZE := address,undefined,fuzzer-no-link
# Branches and comparisons in the arithmetic tell a fuzzer little, and tracing them takes most of its time.
override CFLAGS += -fno-sanitize-coverage=trace-cmp,stack-depth
# Unlike gcc, clang also reports NULL + 0, which is what a pointer to no scratch comes to.
override CFLAGS += -fno-sanitize=pointer-overflow
include tests/c/Makefile

SECONDS ?= 20
TARGETS ?= onnx container config model
FUZZ := build/fuzz
.PHONY: fuzzers fuzz

$(BUILD)/csrc/formats/%.o $(BUILD)/csrc/passes/precision/%.o: OWN_FLAGS += -fsanitize-coverage=trace-cmp
$(BUILD)/csrc/cpu/micro/%.o: OWN_FLAGS += -fno-sanitize=undefined,fuzzer-no-link

fuzzers: $(TARGETS:%=$(FUZZ)/%)

$(TARGETS:%=$(FUZZ)/%): $(FUZZ)/%: $(BUILD)/tests/fuzz/fuzz_%.o $(BUILD)/tests/fuzz/exercise.o $(BUILD)/libengine.a
	@mkdir -p $(FUZZ)/found $(FUZZ)/corpus/$*
	@$(LINK) -fsanitize=fuzzer $^ $(LIBS) -o $@ -Wl,--wrap=tv_memory_limit,--wrap=tv_memory_check

fuzz: $(TARGETS:%=fuzz-%)

fuzz-%: $(FUZZ)/%
	@$< $(FUZZ)/corpus/$* $(FUZZ)/seeds/$(subst onnx,model,$*) -max_total_time=$(SECONDS) -timeout=30 -max_len=32768 \
	  -entropic=0 -malloc_limit_mb=-1 -artifact_prefix=$(FUZZ)/found/$*- > $<.log 2>&1 || { tail -n 80 $<.log; exit 1; }
	@echo "$*: $$(tail -n 1 $<.log)"

-include $(wildcard $(BUILD)/tests/fuzz/*.d)
