# Builds and runs the C tests. Call it from the repository's root, as `make test-c` does.
#
# Each tests/c/<folder>/test_*.c is a program, linked against the engine without its Python binding.
#   ONLY=base        runs the tests whose path contains that text
#   SANITIZE=address,undefined
#   RUNNER=valgrind  prefixes each program

override TOLVA_WERROR := 1
include csrc/Makefile
.DEFAULT_GOAL := all

$(BUILD)/tests/%.o: OWN_FLAGS += -Itests/c
$(BUILD)/tests/c/backend/test_packed_image: LIBS += -Wl,--build-id=none

ifeq ($(EMULATED),avx512)
%_avx512.o: OWN_FLAGS += -mno-avx512f -Wno-psabi -isystem tests/c/emulated -DTV_AVX512_EMULATED
%_vnni_avx2.o: OWN_FLAGS += -Wno-psabi -isystem tests/c/emulated -DTV_AVX_VNNI_EMULATED
%/base/cpu.o: OWN_FLAGS += -DTV_AVX512_EMULATED
endif

TESTS := $(filter-out $(FOREIGN),$(sort $(shell find tests/c -name 'test_*.c')))
CHOSEN := $(if $(ONLY),$(foreach test,$(TESTS),$(if $(findstring $(ONLY),$(test)),$(test))),$(TESTS))
PROGRAMS := $(CHOSEN:%.c=$(BUILD)/%)

.PHONY: all $(PROGRAMS:=.run)
all: $(PROGRAMS:=.run)
	$(if $(PROGRAMS),,$(error no C test matches ONLY=$(ONLY)))

$(PROGRAMS:=.run): %.run: %
	@printf '%s: ' $(*:$(BUILD)/%=%) && $(RUNNER) $<

$(PROGRAMS): %: %.o $(BUILD)/libengine.a
	@$(LINK) $^ $(LIBS) -o $@

# Unlike the installed library, this one shows the engine's inner functions.
$(BUILD)/libengine.a: $(ENGINE)
	@rm -f $@ && $(AR) rcs $@ $(OBJECTS)

# A copy of the Python package in PACKAGE, with an extension made of the same objects. PYTHON must have NumPy.
PYTHON ?= python3
BINDING := $(patsubst %.c,$(BUILD)/%.o,$(wildcard csrc/python/*.c))
$(BINDING): OWN_FLAGS += $(PYTHON_FLAGS) $(HEADERS)
ifdef PACKAGE
HEADERS := $(shell $(PYTHON) -c 'import numpy, sysconfig as s; print("-isystem", s.get_path("include"), "-isystem", numpy.get_include())')
endif
.PHONY: package
package: $(OBJECTS) $(BINDING)
	@rm -rf $(PACKAGE) && mkdir -p $(PACKAGE) && cp -RL python/*tolva $(PACKAGE) && rm -f $(PACKAGE)/tolva/*.so
	@$(LINK) -shared $^ $(LIBS) -o $(PACKAGE)/tolva/_core.abi3.so

-include $(BINDING:.o=.d) $(PROGRAMS:=.d)
