# Builds and runs the C tests. Call it from the repository's root, as `make test-c` does.
#
# Each tests/c/<folder>/test_*.c is a program, linked against the engine without its Python binding.
#   ONLY=base        runs the tests whose path contains that text
#   SANITIZE=address,undefined
#   RUNNER=valgrind  prefixes each program

PYTHON ?= python3
TARGET := $(shell $(CC) -dumpmachine)
comma := ,
BUILD := build/c-tests/$(notdir $(lastword $(CC)))-$(TARGET)$(subst $(comma),-,$(SANITIZE:%=-%))$(EMULATED:%=-%)

# Sets FLAGS, also for each instruction set's files, and FOREIGN: the files of other architectures.
include $(BUILD)/flags.mk
FLAGS += -Werror -Itests/c $(SANITIZE:%=-O1 -g1 -fno-omit-frame-pointer -fsanitize=% -fno-sanitize-recover=all) $(CFLAGS)

ifneq ($(SANITIZE),)
$(BUILD)/csrc/cpu/micro/%.o: FLAGS += -DTV_ROLLED_LOOPS -fno-sanitize-address-use-after-scope
$(BUILD)/csrc/cpu/micro/%.o: FLAGS += -fno-sanitize=null,alignment,pointer-overflow,object-size
endif

ifeq ($(EMULATED),avx512)
%_avx512.o: FLAGS += -mno-avx512f -Wno-psabi -isystem tests/c/emulated -DTV_AVX512_EMULATED
%/micro.o %/dot.o %/base/cpu.o: FLAGS += -DTV_AVX512_EMULATED
endif

SOURCES := $(filter-out csrc/python/% $(FOREIGN),$(shell find csrc -name '*.c'))
TESTS := $(filter-out $(FOREIGN),$(sort $(shell find tests/c -name 'test_*.c')))
CHOSEN := $(if $(ONLY),$(foreach test,$(TESTS),$(if $(findstring $(ONLY),$(test)),$(test))),$(TESTS))
OBJECTS := $(SOURCES:%.c=$(BUILD)/%.o)
PROGRAMS := $(CHOSEN:%.c=$(BUILD)/%)

.DELETE_ON_ERROR:
.PHONY: all $(PROGRAMS:=.run)
all: $(PROGRAMS:=.run)
	$(if $(PROGRAMS),,$(error no C test matches ONLY=$(ONLY)))

$(PROGRAMS:=.run): %.run: %
	@printf '%s: ' $(*:$(BUILD)/%=%) && $(RUNNER) $<

$(PROGRAMS): %: %.o $(BUILD)/libtolva.a
	@$(CC) $(FLAGS) $^ -o $@ -lm -ldl $(LDFLAGS)

# A copy of the Python package in PACKAGE, with an extension made of the same objects. PYTHON must have NumPy.
BINDING := $(patsubst %.c,$(BUILD)/%.o,$(wildcard csrc/python/*.c))
$(BINDING): FLAGS += $(PYTHON_FLAGS) $(HEADERS)
ifdef PACKAGE
HEADERS := $(shell $(PYTHON) -c 'import numpy, sysconfig as s; print("-isystem", s.get_path("include"), "-isystem", numpy.get_include())')
endif
.PHONY: package
package: $(OBJECTS) $(BINDING)
	@rm -rf $(PACKAGE) && mkdir -p $(PACKAGE) && cp -RL python/*tolva $(PACKAGE) && rm -f $(PACKAGE)/tolva/*.so
	@$(CC) $(FLAGS) -shared $^ -o $(PACKAGE)/tolva/_core.abi3.so -Wl,--build-id -lm -ldl $(LDFLAGS)

# The folders are prerequisites so that a deleted file leaves the library.
$(BUILD)/libtolva.a: $(OBJECTS) $(sort $(dir $(SOURCES)))
	@rm -f $@ && $(AR) rcs $@ $(OBJECTS)

$(BUILD)/%.o: %.c $(BUILD)/flags.mk
	@mkdir -p $(@D)
	@$(CC) $(FLAGS) -MMD -MP -c $< -o $@

$(BUILD)/flags.mk: setup.py tests/c/flags.py tests/c/Makefile
	@mkdir -p $(@D) && $(PYTHON) tests/c/flags.py $(TARGET) > $@

-include $(OBJECTS:.o=.d) $(BINDING:.o=.d) $(PROGRAMS:=.d)
