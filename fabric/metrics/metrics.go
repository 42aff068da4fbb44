// Package metrics serves this process's endpoints to Prometheus. It needs no agent:
//
//	http.Handle("/metrics", metrics.Handler())
//
// The series are those of "xfab metrics", under each endpoint's Config.Name.
package metrics

import (
	"net/http"

	"github.com/xfab-io/xfab/internal/host/metrics"
	"github.com/xfab-io/xfab/internal/host/status"
)

// Handler serves the metrics of every endpoint that the process has open at the
// time of the request. It serves four requests at once, and answers more with 503.
func Handler() http.Handler {
	var endpoints metrics.Endpoints
	return metrics.Source(func(m metrics.Series) { endpoints.Emit(m, status.Local()) }).Handler()
}
