# The conformance suite and the rates under faults. See docs/testing.md.

.PHONY: conformance rates

conformance: ## run the conformance suite (ARGS='-backend gni -far "ssh node2"' for another back end)
	CGO_ENABLED=$(if $(strip $(TAGS)),1,0) $(GO) test -c -tags '$(strip $(TAGS))' -o bin/conformance.test ./fabric/test/conformance
	bin/conformance.test $(ARGS)

rates: ## measure throughput under loss, fairness, and cost with many peers (needs root)
	CGO_ENABLED=0 $(GO) test -run '^$$' -bench . -benchtime 1x ./fabric/test/faults
