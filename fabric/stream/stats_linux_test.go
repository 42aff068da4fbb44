package stream_test

import (
	"io"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/host/status"
)

func TestStreamsCountWithTheirEndpoint(t *testing.T) {
	r := loopback(t, fabric.Config{Name: t.Name()})
	dialed, accepted := r.pair(t)
	buf := make([]byte, 5000)
	_, err := dialed.Write(buf)
	must(t, err)
	_, err = io.ReadFull(accepted, buf)
	must(t, err)
	check := func(peers int) (shown map[string]status.Endpoint) {
		t.Helper()
		if c, s := r.client.Stats(), r.server.Stats(); c.BytesSent != 5000 || s.BytesReceived != 5000 || c.Peers != peers || s.Peers != peers {
			t.Errorf("the dialer has %+v, and the listener %+v", c, s)
		}
		shown = map[string]status.Endpoint{}
		for _, e := range status.Local() {
			if e.Name == t.Name() {
				shown[e.Addr] = e
			}
		}
		return shown
	}
	listener := r.listener.Addr().String()
	shown := check(1)
	if c := shown[r.client.Addr()]; len(shown) != 3 || len(c.Peers) != 1 || c.Peers[0].Service != "test" || c.BytesSent != 5000 ||
		shown[listener].BytesReceived != 5000 || shown[r.server.Addr()].BytesReceived != 0 {
		t.Errorf("status has %+v", shown)
	}

	must(t, dialed.Close())
	must(t, accepted.Close())
	must(t, r.listener.Close())
	if shown = check(0); len(shown) != 2 || shown[r.client.Addr()].BytesSent != 5000 || shown[r.server.Addr()].BytesReceived != 5000 {
		t.Errorf("once all is closed, status has %+v", shown)
	}
}
