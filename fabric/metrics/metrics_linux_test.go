package metrics_test

import (
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/metrics"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

var must = labtest.Must

func open(t *testing.T, name string) *fabric.Endpoint {
	ep, err := fabric.Open(fabric.Config{Name: name, Listen: "127.0.0.1:0", Backend: "udp"})
	must(t, err)
	t.Cleanup(func() { ep.Close() })
	return ep
}

// scrape checks that there is a line for each pattern, in which "…" stands for any labels.
func scrape(t *testing.T, h http.Handler, patterns ...string) string {
	t.Helper()
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for _, p := range patterns {
		if !regexp.MustCompile("(?m)^xfab_" + strings.ReplaceAll(regexp.QuoteMeta(p), "…", ".*") + "$").MatchString(w.Body.String()) {
			t.Fatalf("no %s in\n%s", p, w.Body)
		}
	}
	return w.Body.String()
}

func TestHandlerGivesWhatTheAlertsNeed(t *testing.T) {
	server, client := open(t, `a "store"`), open(t, "")
	service, err := server.Service("blobs", nil)
	must(t, err)
	r, err := server.Alloc(100, rma.Write)
	must(t, err)
	p, err := client.Connect(t.Context(), service.Addr(), nil)
	must(t, err)
	must(t, p.Write(t.Context(), r.Key(), 0, make([]byte, 100)))
	text := scrape(t, metrics.Handler(),
		`endpoint_accesses_total{addr="",direction="in",name="a \"store\"",uid=…} 1`,
		`endpoint_bytes_total{…direction="out",name="metrics.test"…} 100`,
		`service_bytes_total{…direction="in"…service="blobs"…} 100`,
		`endpoint_regions{…store…} 1`,
		`endpoint_round_trip_seconds{…store…peer="median"…} …`,
		`endpoint_path_peers{…store…path="udp"…use="bulk"} 1`)
	if problems, err := promlint.New(strings.NewReader(text)).Lint(); err != nil || len(problems) > 0 {
		t.Error(problems, err)
	}
	rules, err := os.ReadFile("../../packaging/prometheus/alerts.yml")
	must(t, err)
	for _, name := range regexp.MustCompile(`xfab_\w+`).FindAllString(string(rules), -1) {
		if !strings.Contains(text, name+"{") {
			t.Errorf("an alert uses %s, which is not served", name)
		}
	}
}

func TestLabelsOutlastRestartsAndNeighbours(t *testing.T) {
	h, first, second := metrics.Handler(), open(t, "worker"), open(t, "worker")
	_, err := second.Alloc(8, rma.Write)
	must(t, err)
	const fresh, kept = `endpoint_regions{addr="",name="worker",uid=…} 0`, `endpoint_regions{addr="",name="worker#2",uid=…} 1`
	scrape(t, h, fresh, kept)
	must(t, first.Close())
	scrape(t, h, kept)
	open(t, "worker")
	scrape(t, h, fresh, kept)
}
