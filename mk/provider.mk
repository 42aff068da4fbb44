# The libfabric provider. It needs a C compiler and libfabric's headers.

.PHONY: provider test-provider test-provider-libfabric2 test-provider-mpich

# Goroutine stacks must stay long enough for the program's signal handlers.
provider: ## build the libfabric provider, bin/libxfab-fi.so
	CGO_ENABLED=1 $(GO) build -trimpath -tags provider -buildmode=c-shared \
		-ldflags '-X runtime.godebugDefault=gcshrinkstackoff=1' -o bin/libxfab-fi.so ./cmd/libxfab-fi
	@rm -f bin/libxfab-fi.h

test-provider: provider ## run C programs, fi_pingpong and Open MPI on the provider (root; TESTFLAGS=)
	CGO_ENABLED=1 $(GO) test -tags provider $(TESTFLAGS) ./cmd/libxfab-fi/internal/...
	CGO_ENABLED=0 $(GO) test -tags provider -count=1 $(TESTFLAGS) ./cmd/libxfab-fi/test

LIBFABRIC2 := $(TOOLS)/libfabric2

test-provider-libfabric2: provider ## run the C tests and fi_pingpong in conda-forge's libfabric 2.x (micromamba)
	[ -f $(LIBFABRIC2)/lib/libfabric.so.1 ] || micromamba create -q -y -p $(LIBFABRIC2) -c conda-forge 'libfabric>=2,<3'
	CGO_ENABLED=0 $(GO) test -tags provider -count=1 -run 'TestInfo|TestCalls|TestPingpong' $(TESTFLAGS) \
		./cmd/libxfab-fi/test -libfabric2 $(LIBFABRIC2)/lib

MPICH := $(TOOLS)/mpich

$(MPICH)/bin/mpiexec:
	micromamba create -q -y -p $(MPICH) -c conda-forge 'mpich>=5,<6'

tools: $(if $(shell command -v micromamba),$(MPICH)/bin/mpiexec)

test-provider-mpich: provider $(MPICH)/bin/mpiexec ## run MPI programs under conda-forge's MPICH (root, micromamba)
	CGO_ENABLED=0 $(GO) test -tags provider -count=1 -run TestMPICH $(TESTFLAGS) ./cmd/libxfab-fi/test -mpich $(MPICH)

bin/mpi-pingpong: bench/compare/mpi/pingpong.c
	@mkdir -p bin
	mpicc -O2 -Wall -o $@ $<

# Without these, make compare reports their rows as missing.
compare: $(if $(wildcard /usr/include/rdma/fabric.h),provider) $(if $(shell command -v mpicc),bin/mpi-pingpong)
