# The example alerts for Prometheus.

PROMTOOL ?= $(or $(shell command -v promtool),$(TOOLS)/prometheus/usr/bin/promtool)

.PHONY: test-alerts
test-alerts: $(PROMTOOL) ## check and try the example alerts with promtool
	$(PROMTOOL) check rules packaging/prometheus/alerts.yml
	$(PROMTOOL) test rules packaging/prometheus/alerts_test.yml

# The package is only unpacked, since installing it would start a server.
$(TOOLS)/prometheus/usr/bin/promtool:
	mkdir -p $(TOOLS)/prometheus
	cd $(TOOLS)/prometheus && apt-get -qq download prometheus && dpkg -x prometheus_*.deb . && rm prometheus_*.deb
	touch $@
