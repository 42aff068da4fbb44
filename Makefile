# "make help" lists the targets. Each part of the project keeps its own in mk/.

GO ?= go
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)

# The build tags of the cgo back ends to link. Files in mk/ add those whose
# headers are installed; "make TAGS=" gives the pure Go build regardless.
TAGS ?=
GOBUILD = CGO_ENABLED=$(if $(strip $(TAGS)),1,0) $(GO) build -trimpath -tags '$(strip $(TAGS))'

# Tools live outside the checkout, and outside go.mod.
TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/xfab
LINT_VERSION := 2.12.2
LINT_HOME := $(TOOLS)/golangci-lint-$(LINT_VERSION)
LINT := $(LINT_HOME)/bin/golangci-lint

# Tests in namespaces keep a core busy on each side, so a package gets two.
TEST_JOBS ?= $(shell n=$$(getconf _NPROCESSORS_ONLN); echo $$((n > 3 ? n / 2 : 1)))
PKGS ?= ./...

.DEFAULT_GOAL := build
.PHONY: build help demo test lint tools clean

build: ## build bin/xfab (the default)
	$(GOBUILD) -ldflags '-X main.release=$(VERSION)' -o bin/xfab ./cmd/xfab

help: ## list the targets
	@awk -F ':.*## ' '/^[a-zA-Z0-9_-]+:.*## / { printf "  %-18s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

# sudo asks for a password only where someone is there to type it.
demo: build ## measure xfab beside kernel TCP, across a veth and on one host, by sudo if need be
	@if [ "$$(id -u)" != 0 ] && command -v sudo >/dev/null && \
		{ sudo -n true 2>/dev/null || { [ -t 0 ] && sudo -v -p 'AF_XDP needs root. Password for %p: '; }; }; \
	then sudo bin/xfab bench --local $(ARGS) && echo; \
	elif [ "$$(id -u)" = 0 ]; then bin/xfab bench --local $(ARGS) && echo; \
	else echo "Without root this leaves out AF_XDP. For that run: sudo bin/xfab bench --local"; fi
	@bin/xfab bench --local $(ARGS) --backend shm

test: ## run the tests; those that need root skip without it (PKGS=, TESTFLAGS=)
	CGO_ENABLED=0 $(GO) test -p $(TEST_JOBS) $(TESTFLAGS) $(PKGS)

lint: $(LINT) ## run golangci-lint, go vet and gofmt, on tests too (PKGS=)
	$(LINT) run --build-tags '$(subst $() ,$(comma),$(strip $(TAGS)))' $(PKGS)
	$(GO) vet -tags '$(strip $(TAGS))' $(PKGS)
	$(if $(filter ./...,$(PKGS)),cd examples/grpc && $(LINT) run)
	@files=$$($$($(GO) env GOROOT)/bin/gofmt -s -l .) && [ -z "$$files" ] || \
		{ echo "not formatted; run gofmt -s -w" $$files; exit 1; }

comma := ,

# Files in mk/ add theirs.
tools: $(LINT) ## fetch the programs that other targets would fetch on first use

# conda-forge's build saves the minutes that compiling it takes.
$(LINT):
	if command -v micromamba >/dev/null; then micromamba create -qy -p $(LINT_HOME) -c conda-forge golangci-lint=$(LINT_VERSION); \
	else GOBIN=$(@D) $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION); fi

clean: ## remove what was built and measured
	rm -rf bin dist out

include $(wildcard mk/*.mk)
