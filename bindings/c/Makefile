# `make` builds the libraries. `make install` only copies them, so it needs no cargo under sudo.
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
CARGO ?= cargo
CARGO_TARGET_DIR ?= ../../target
PROFILE ?= release
# A Rust target such as aarch64-unknown-linux-gnu, to cross-compile.
TARGET ?=

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' ../../Cargo.toml)
SONAME := libflowhub.so.$(basename $(VERSION))
BUILT := $(CARGO_TARGET_DIR)/$(TARGET)/$(PROFILE:dev=debug)

.PHONY: all install header

all:
	$(CARGO) build --locked -p flowhub-c --profile $(PROFILE) $(TARGET:%=--target %)

$(BUILT)/libflowhub_c.so:
	$(MAKE) all

install: $(BUILT)/libflowhub_c.so
	install -Dm644 include/flowhub.h "$(DESTDIR)$(INCLUDEDIR)/flowhub.h"
	install -Dm644 "$(BUILT)/libflowhub_c.a" "$(DESTDIR)$(LIBDIR)/libflowhub.a"
	install -Dm755 "$(BUILT)/libflowhub_c.so" "$(DESTDIR)$(LIBDIR)/$(SONAME)"
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/libflowhub.so"
	install -d "$(DESTDIR)$(LIBDIR)/pkgconfig"
	sed -e 's|@LIBDIR@|$(LIBDIR)|' -e 's|@INCLUDEDIR@|$(INCLUDEDIR)|' -e 's|@VERSION@|$(VERSION)|' \
		flowhub.pc.in > "$(DESTDIR)$(LIBDIR)/pkgconfig/flowhub.pc"

header:
	FLOWHUB_WRITE_HEADER=1 $(CARGO) test --locked -p flowhub-c --test header
