// Package metrics turns snapshots of endpoints into Prometheus metrics.
package metrics

import (
	"net/http"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// maxScrapes bounds those served at once, since each holds every endpoint's answer.
const maxScrapes = 4

// Source emits the metrics of one scrape. It may run several times at once.
type Source func(Series)

// Describe is empty, since the series come and go with the endpoints.
func (Source) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (s Source) Collect(out chan<- prometheus.Metric) { s(Series{out: out}) }

// Registry returns one that holds s alone.
func (s Source) Registry() *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(s)
	return registry
}

// Handler serves s. One process's nonsense does not hide the others' figures.
func (s Source) Handler() http.Handler {
	return promhttp.HandlerFor(s.Registry(), promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: maxScrapes})
}

// Series emits metrics that share some labels.
type Series struct {
	out           chan<- prometheus.Metric
	names, values []string
}

// With adds a label.
func (s Series) With(name, value string) Series {
	n := len(s.names)
	return Series{s.out, append(s.names[:n:n], name), append(s.values[:n:n], strings.ToValidUTF8(value, "?"))}
}

// Emit makes a counter of a name that ends in "_total", and a gauge of any other.
func (s Series) Emit(name string, value float64, help string) {
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	s.out <- prometheus.MustNewConstMetric(prometheus.NewDesc("xfab_"+name, help, s.names, nil), kind, value, s.values...)
}
