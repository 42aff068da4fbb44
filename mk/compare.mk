.PHONY: compare figures bin/compare

bin/compare:
	CGO_ENABLED=0 $(GO) build -o $@ ./bench/compare

# ARGS='-only send/raw' measures one target; ARGS=-help lists the flags.
compare: build bin/compare ## measure xfab against the bare link and its peers, as root (ARGS=)
	$(if $(filter 0,$(shell id -u)),,sudo) bin/compare $(ARGS)

figures: bin/compare ## put the figures of the last make compare into docs/performance.md
	bin/compare -docs docs/performance.md
