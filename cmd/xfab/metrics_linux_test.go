package main

import (
	"context"
	"io"
	"net"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// scrape gets the metrics that are served at port 9640 of a host.
func scrape(t *testing.T, h *lab.Host) string {
	t.Helper()
	client := http.Client{Timeout: hangTimeout, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(_ context.Context, network, addr string) (c net.Conn, err error) {
			err = h.Do(func() (err error) { c, err = net.Dial(network, addr); return err })
			return c, err
		},
	}}
	response, err := client.Get("http://127.0.0.1:9640/metrics")
	labtest.Must(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	labtest.Must(t, err)
	return string(text)
}

func awaitMetric(t *testing.T, h *lab.Host, pattern string) {
	t.Helper()
	for deadline := time.Now().Add(hangTimeout); ; time.Sleep(20 * time.Millisecond) {
		if text := scrape(t, h); regexp.MustCompile(pattern).MatchString(text) {
			return
		} else if time.Now().After(deadline) {
			t.Fatalf("no %s in\n%s", pattern, text)
		}
	}
}

func TestMetricsAndWatchNeedNoAgent(t *testing.T) {
	h, _ := newPair(t, lab.LinkOptions{})
	echo := labtest.Spawn(t, h.Namespace, asMember, "echo")
	addr := echo.ReadLine()
	p := startPump(t, h, asMember, addr)
	p.await("shm")
	runXfab(t, h.Namespace, asMember, "metrics").says(t, exitDone, `xfab_endpoint_up{addr="`+addr+`",name="`, `path="shm",uid="61001",use="receive"} 1`)
	startXfab(t, h.Namespace, asRoot, "metrics", "--listen", "127.0.0.1:9640")
	runXfab(t, h.Namespace, asMember, "metrics", "--listen", "127.0.0.1:9640").complains(t, exitFailed, `"127.0.0.1:9640": address already in use`)
	awaitMetric(t, h, `xfab_endpoint_round_trip_seconds{.*} [0-9]`)

	watcher := startXfab(t, h.Namespace, asMember, "status", "--watch", "--interval", "100ms")
	ctx, cancel := context.WithTimeout(t.Context(), hangTimeout)
	defer cancel()
	// The echo starts no access, and serves the pump's.
	for row := regexp.MustCompile(`^\S+ \d+ [1-9]\S* [1-9]\S* 0 [1-9].* 1 shm$`); ; {
		line, err := watcher.Line(ctx)
		if labtest.Must(t, err); row.MatchString(strings.Join(strings.Fields(line), " ")) {
			break
		}
	}

	labtest.Must(t, h.Do(func() error {
		e, err := fabric.Open(fabric.Config{Name: "survivor", Secret: []byte(pumpSecret)})
		if err == nil {
			t.Cleanup(func() { e.Close() })
			_, err = e.Connect(ctx, addr, nil)
		}
		return err
	}))
	p.Kill()
	echo.Kill()
	awaitMetric(t, h, `xfab_endpoint_lost_peers_total{addr="",cause="gone",name="survivor",uid="0"} 1`)
}
