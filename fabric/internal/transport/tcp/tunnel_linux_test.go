package tcp

import (
	"net/netip"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/poller"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
)

func TestAnErrorWithoutItsSessionLetsTheEndpointSleep(t *testing.T) {
	sleeper, err := poller.New()
	if err != nil {
		t.Fatal(err)
	}
	defer sleeper.Close()
	opened, err := Open(transport.Config{Name: "auto", PeerTimeout: time.Minute, Poller: sleeper, MaxConns: 1})
	if err != nil {
		t.Fatal(err)
	}
	defer opened.Close()
	tr := opened.(*Transport)
	if err = tr.openSessions(); err != nil {
		t.Fatal(err)
	}
	r, _ := tr.tunnel.Route(0, netip.MustParseAddrPort("127.0.0.1:1"), nil)
	r.(*route).quote = []byte("a keepalive")
	r.(*route).link.report(1)
	r.Close()
	if tr.Poll(); tr.Arm() != mono.Never {
		t.Error("it has something to do for ever")
	}
}
