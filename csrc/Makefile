# Builds the engine without its Python binding, which takes only make and a C compiler with its binutils. Call it from
# the repository's root, as `make install` does. The C tests and the fuzzers include it, and so share its objects.
#
# CC, CFLAGS and LDFLAGS are honoured. SANITIZE=address,undefined builds with those sanitizers, in a folder of its own.

include csrc/flags.mk

TARGET := $(shell $(CC) -dumpmachine)
comma := ,
BUILD := build/c/$(notdir $(lastword $(CC)))-$(TARGET)$(subst $(comma),-,$(SANITIZE:%=-%))$(EMULATED:%=-%)

ISAS := $(ISAS_$(firstword $(subst -, ,$(TARGET))))
FOREIGN := $(foreach isa,$(filter-out $(ISAS),$(ISAS_x86_64) $(ISAS_aarch64)),%_$(isa).c)
SOURCES := $(filter-out csrc/python/% $(FOREIGN),$(sort $(shell find csrc -name '*.c')))
OBJECTS := $(SOURCES:%.c=$(BUILD)/%.o)
# The folders are listed so that a deleted file leaves the libraries.
ENGINE := $(OBJECTS) $(sort $(dir $(SOURCES)))

WERROR := $(if $(filter 1,$(TOLVA_WERROR)),-Werror)
ISA_FLAGS = $(FLAGS_$(lastword $(subst _, ,$*)))
SANITIZER_FLAGS := $(SANITIZE:%=-O1 -g1 -fno-omit-frame-pointer -fsanitize=% -fno-sanitize-recover=all)
LINK := $(CC) $(SANITIZER_FLAGS) $(CFLAGS) $(LINK_FLAGS_linux) $(LDFLAGS)

# OWN_FLAGS are for some files alone.
ifneq ($(SANITIZE),)
$(BUILD)/csrc/cpu/micro/%.o: OWN_FLAGS += -DTV_ROLLED_LOOPS -fno-sanitize-address-use-after-scope
$(BUILD)/csrc/cpu/micro/%.o: OWN_FLAGS += -fno-sanitize=null,alignment,pointer-overflow,object-size
endif

.DELETE_ON_ERROR:
.PHONY: always

$(BUILD)/%.o: %.c $(BUILD)/command $(MAKEFILE_LIST)
	@mkdir -p $(@D)
	@$(CC) $(FLAGS) $(ISA_FLAGS) $(WERROR) $(SANITIZER_FLAGS) $(CFLAGS) $(OWN_FLAGS) -MMD -MP -c $< -o $@

$(BUILD)/csrc/opencl/sources.o: $(wildcard $(EMBEDDED))

# It changes only when the user's flags do, and everything is then built again.
$(BUILD)/command: export COMMAND := $(LINK)
$(BUILD)/command: always
	@mkdir -p $(@D) && echo "$$COMMAND" | cmp -s - $@ || echo "$$COMMAND" > $@

-include $(OBJECTS:.o=.d)
