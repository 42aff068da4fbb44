# The XDP program. Its objects are committed, and CI checks that this version of clang made them.
CLANG ?= clang-14
LLVM_STRIP ?= llvm-strip-14
BPF_OUT ?= .

.PHONY: bpf
bpf: ## compile bpf/c into the committed objects (needs clang-14, llvm-14, libbpf-dev)
	cd bpf && $(GO) run github.com/cilium/ebpf/cmd/bpf2go -go-package bpf -output-dir $(BPF_OUT) \
		-cc $(CLANG) -strip $(LLVM_STRIP) -tags linux -target bpfel,bpfeb \
		xdp c/xfab.c -- -mcpu=v3 -Wall -Wextra -Werror -I/usr/include/$$(uname -m)-linux-gnu
