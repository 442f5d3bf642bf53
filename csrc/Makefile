# Builds and installs the C libraries, which takes only make and a C compiler with its binutils. Call it from the
# repository's root, as `make install` does. The C tests and the fuzzers include it, and so share its objects.
#
# CC, CFLAGS and LDFLAGS are honoured. SANITIZE=address,undefined builds with those sanitizers, in a folder of its own.

include csrc/flags.mk

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
OBJCOPY ?= $(shell $(CC) -print-prog-name=objcopy)

VERSION := $(shell sed -n 's/^.define TOLVA_VERSION "\(.*\)"/\1/p' csrc/include/tolva/tolva.h)
# The interface only grows, so this does not follow the version.
SONAME := libtolva.so.0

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
.PHONY: libraries install always

libraries: $(BUILD)/libtolva.so $(BUILD)/libtolva.a

# Plugins keep pointers into the library for good, so dlclose must leave it in place.
$(BUILD)/libtolva.so: $(ENGINE)
	@$(LINK) -shared -Wl,-soname,$(SONAME),-z,nodelete $(OBJECTS) $(LIBS) -o $@

# An archive of the objects would show every inner function to the application's linker. Joined into one object, they
# can all be local.
$(BUILD)/libtolva.a: $(ENGINE)
	@$(CC) -r -nostdlib -Wl,--build-id=none $(OBJECTS) -o $(BUILD)/tolva.o
	@$(OBJCOPY) --wildcard --keep-global-symbol='tolva_*' $(BUILD)/tolva.o
	@rm -f $@ && $(AR) rcs $@ $(BUILD)/tolva.o

absolute = $(if $(filter /%,$(firstword $(1))),,$(CURDIR)/)$(1)
escaped = $(subst $() ,\ ,$(call absolute,$(1)))

define PKG_CONFIG_FILE
prefix=$(call escaped,$(PREFIX))
includedir=$${prefix}/include
libdir=$(subst $(call escaped,$(PREFIX))/,$${prefix}/,$(call escaped,$(LIBDIR)))

Name: tolva
Description: A neural-network inference engine for ONNX models
Version: $(VERSION)
Cflags: -I$${includedir}$(if $(SANITIZE), -fsanitize=$(SANITIZE))
Libs: -L$${libdir} -ltolva$(if $(SANITIZE), -fsanitize=$(SANITIZE))
Libs.private: $(LIBS)
endef

install: export PC := $(PKG_CONFIG_FILE)
install: libraries
	@install -d "$(DESTDIR)$(PREFIX)/include/tolva" "$(DESTDIR)$(LIBDIR)/pkgconfig"
	@install -m 644 csrc/include/tolva/*.h "$(DESTDIR)$(PREFIX)/include/tolva"
	@install -m 644 $(BUILD)/libtolva.a "$(DESTDIR)$(LIBDIR)"
	@install -m 755 $(BUILD)/libtolva.so "$(DESTDIR)$(LIBDIR)/libtolva.so.$(VERSION)"
	@ln -sf libtolva.so.$(VERSION) "$(DESTDIR)$(LIBDIR)/$(SONAME)"
	@ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/libtolva.so"
	@printf '%s\n' "$$PC" > $(BUILD)/tolva.pc && install -m 644 $(BUILD)/tolva.pc "$(DESTDIR)$(LIBDIR)/pkgconfig"
	@echo "installed tolva $(VERSION) in $(DESTDIR)$(PREFIX)"

$(BUILD)/%.o: %.c $(BUILD)/command $(MAKEFILE_LIST)
	@mkdir -p $(@D)
	@$(CC) $(FLAGS) $(ISA_FLAGS) $(WERROR) $(SANITIZER_FLAGS) $(CFLAGS) $(OWN_FLAGS) -MMD -c $< -o $@

# A deleted header is no error. -MP would do the same, but ccache could then not reuse setup.py's objects.
%.h: ;
%.def: ;

$(BUILD)/csrc/opencl/driver/sources.o: $(wildcard $(EMBEDDED))

# It changes only when the user's flags do, and everything is then built again.
$(BUILD)/command: export COMMAND := $(LINK)
$(BUILD)/command: always
	@mkdir -p $(@D) && echo "$$COMMAND" | cmp -s - $@ || echo "$$COMMAND" > $@

-include $(OBJECTS:.o=.d)
