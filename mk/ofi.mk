# The libfabric back ends. See docs/backends.md.

ifeq ($(shell $(GO) env GOOS GOARCH 2>/dev/null),$(shell echo linux; $(GO) env GOHOSTARCH 2>/dev/null || true))
TAGS += $(shell $(CC) $(CGO_CFLAGS) -E -include rdma/fabric.h -x c /dev/null >/dev/null 2>&1 && echo ofi)
endif

.PHONY: ofi-suite test-ofi test-ofi2

# libfabric 1.17 reads /proc/kallsyms twice as it loads, which would be most of the
# CPU time of the suite's 200 processes. In a mount namespace of their own it is empty.
OFI_QUICK = unshare --mount sh -c 'mount --bind /dev/null /proc/kallsyms; exec "$$@"' sh

# The suite, with each side in a network namespace.
OFI_SUITE = $(OFI_QUICK) bin/conformance-ofi.test -lab -test.parallel 8 $(ARGS) -backend

ofi-suite:
	CGO_ENABLED=1 $(GO) test -c -tags ofi -o bin/conformance-ofi.test ./fabric/test/conformance

bin/strict-libfabric.so: $(wildcard fabric/ofi/testdata/strict/*)
	@mkdir -p bin
	$(CC) -Wall -O1 -shared -fPIC -o $@ $(filter %.c,$^) -Wl,-Bsymbolic,--version-script=$(filter %.map,$^) -ldl

test-ofi: ofi-suite bin/strict-libfabric.so ## run the suite on the system's libfabric, and under gni's rules (needs root)
	XFAB_TEST_STRICT=$(CURDIR)/bin/strict-libfabric.so CGO_ENABLED=1 $(OFI_QUICK) $(GO) test -tags ofi -count=1 $(TESTFLAGS) ./fabric/ofi
	$(OFI_SUITE) 'ofi:tcp;ofi_rxm' -option mr=basic
	$(OFI_SUITE) ofi:sockets -option mr=basic
	XFAB_LIBFABRIC=$(CURDIR)/bin/strict-libfabric.so $(OFI_SUITE) gni -option cookie=0x12340000

# LIBFABRIC2 is a prefix, shared with provider.mk.
test-ofi2: export XFAB_LIBFABRIC = $(LIBFABRIC2)/lib/libfabric.so.1
test-ofi2: ofi-suite ## run the suite on libfabric 2 from conda-forge (needs root and micromamba)
	[ -d $(LIBFABRIC2) ] || micromamba create -q -y -p $(LIBFABRIC2) -c conda-forge 'libfabric>=2,<3'
	$(OFI_SUITE) 'ofi:tcp;ofi_rxm' -option mr=basic
	$(OFI_SUITE) ofi:sockets -option mr=basic
