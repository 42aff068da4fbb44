.PHONY: compare figures bin/compare

bin/compare:
	CGO_ENABLED=0 $(GO) build -o $@ ./bench/compare

# BASE is a git revision to compare with. Its binaries are built once, by its own Makefile.
ifneq ($(BASE),)
BASE_COMMIT := $(or $(shell git rev-parse --verify --quiet '$(BASE)^{commit}'),$(error BASE=$(BASE) is not a git revision))
BASE_TREE := $(TOOLS)/base/$(BASE_COMMIT)

compare: $(BASE_TREE)/rows.txt

$(BASE_TREE)/rows.txt:
	mkdir -p $(@D)
	git archive $(BASE_COMMIT) | tar -x -C $(@D)
	$(MAKE) -s -C $(@D) compare BASE= ARGS=-list VERSION=$(BASE_COMMIT) >$@.new
	mv $@.new $@
endif

# Debian's UCX is years older and slower. Without micromamba it must do; the report names the version.
UCX_VERSION := 1.22.0
UCX_HOME := $(TOOLS)/ucx-$(UCX_VERSION)

compare tools: $(if $(shell command -v micromamba),$(UCX_HOME)/bin/ucx_perftest)

$(UCX_HOME)/bin/ucx_perftest:
	micromamba create -qy -p $(UCX_HOME) -c conda-forge ucx=$(UCX_VERSION)

# ARGS='-only send/raw' measures one target; ARGS=-help lists the flags.
compare: build bin/compare ## measure xfab against the bare link and its peers, as root (ARGS=, BASE=)
	$(if $(filter 0,$(shell id -u)),,sudo) env PATH="$(UCX_HOME)/bin:$$PATH" bin/compare $(if $(BASE),-base $(BASE_TREE)/bin) $(ARGS)

figures: bin/compare ## put the figures of the last make compare into docs/performance.md
	bin/compare -docs docs/performance.md
