# The gRPC example is a module of its own, which ./... does not reach.

.PHONY: bin/grpc-example test-grpc

bin/grpc-example:
	CGO_ENABLED=0 $(GO) -C examples/grpc build -o $(CURDIR)/$@ .

test-grpc: ## run gRPC over package stream (TESTFLAGS=)
	CGO_ENABLED=0 $(GO) -C examples/grpc vet .
	CGO_ENABLED=0 $(GO) -C examples/grpc test $(TESTFLAGS) .

compare: bin/grpc-example
