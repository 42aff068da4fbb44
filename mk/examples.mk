# The gRPC example is a module of its own, which ./... does not reach.

.PHONY: bin/grpc-example test-grpc

bin/grpc-example:
	$(GO) -C examples/grpc build -o $(CURDIR)/$@ .

test-grpc: ## run gRPC over package stream (TESTFLAGS=)
	$(GO) -C examples/grpc test $(TESTFLAGS) .

compare: bin/grpc-example
