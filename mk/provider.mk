# The libfabric provider. It needs a C compiler and libfabric's headers.

.PHONY: provider test-provider test-provider-libfabric2

provider: ## build the libfabric provider, bin/libxfab-fi.so
	CGO_ENABLED=1 $(GO) build -trimpath -tags provider -buildmode=c-shared -o bin/libxfab-fi.so ./cmd/libxfab-fi
	@rm -f bin/libxfab-fi.h

test-provider: provider ## run C programs, fi_pingpong and Open MPI on the provider (root; TESTFLAGS=)
	CGO_ENABLED=0 $(GO) test -tags provider -count=1 $(TESTFLAGS) ./cmd/libxfab-fi/test

LIBFABRIC2 := $(TOOLS)/libfabric2

test-provider-libfabric2: provider ## run the provider's C tests in conda-forge's libfabric 2.x (micromamba)
	[ -d $(LIBFABRIC2) ] || micromamba create -q -y -p $(LIBFABRIC2) -c conda-forge 'libfabric>=2,<3'
	CGO_ENABLED=0 $(GO) test -tags provider -count=1 -run TestCalls $(TESTFLAGS) ./cmd/libxfab-fi/test -libfabric $(LIBFABRIC2)

bin/mpi-pingpong: bench/compare/mpi/pingpong.c
	@mkdir -p bin
	mpicc -O2 -Wall -o $@ $<

# Without these, make compare reports their rows as missing.
compare: $(if $(wildcard /usr/include/rdma/fabric.h),provider) $(if $(shell command -v mpicc),bin/mpi-pingpong)
