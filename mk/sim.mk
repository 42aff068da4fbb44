.PHONY: soak fuzz

SOAK ?= 5m
soak: ## run the simulator on fresh seeds (SOAK=5m)
	$(GO) test ./fabric/test/sim -run Stories -v -timeout 0 -soak $(SOAK)

FUZZ ?= 20s
fuzz: ## run every fuzz target in turn (FUZZ=20s each)
	@set -e; for package in $$($(GO) list ./...); do \
		for target in $$($(GO) test -list '^Fuzz' $$package | grep '^Fuzz' || true); do \
			echo "$$package $$target"; $(GO) test $$package -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZ); \
		done; done
