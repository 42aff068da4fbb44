package networks

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// To the listener, the router's rejection comes from the dialer's address.
func TestATranslatingRoutersRejectionLosesNothing(t *testing.T) {
	t.Parallel()
	nw := labtest.Routed(t, 2, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	cfg := fabric.Config{Listen: ":7640", PeerTimeout: 5 * time.Second}
	nft(t, nw.Middle, chain("nat hook postrouting", "udp dport 7640 masquerade;"))
	go serve(open(t, b.Namespace, cfg))
	c := connect(t, open(t, a.Namespace, cfg), at(b.IPv4))
	labtest.Run(t, nw.Middle, "nft", "table inet r { chain c { type filter hook forward priority 0; meta l4proto udp reject; }; }")
	time.Sleep(2 * time.Second)
	labtest.Run(t, nw.Middle, "nft", "delete table inet r")
	labtest.Must(t, c.round())
}

func TestARejectionOnLoopbackLosesNothing(t *testing.T) {
	t.Parallel()
	for _, addr := range []string{"127.0.0.1:7640", "[::1]:7640"} {
		t.Run(addr, func(t *testing.T) {
			t.Parallel()
			a := labtest.Pair(t, lab.LinkOptions{}).Hosts[0]
			go serve(open(t, a.Namespace, fabric.Config{Backend: "udp", Listen: ":7640"}))
			c := connect(t, open(t, a.Namespace, fabric.Config{Backend: "udp"}), addr)
			c.during(func() {
				nft(t, a.Namespace, chain("filter hook input", "meta l4proto udp reject;"))
				time.Sleep(time.Second)
				nft(t, a.Namespace, "")
			})
		})
	}
}

func TestADialWithoutCarrierSaysSo(t *testing.T) {
	t.Parallel()
	nw := labtest.Bridged(t, 2, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	labtest.Must(t, a.Sysctl("net.ipv4.neigh.lab0.retrans_time_ms", "50"))
	labtest.Must(t, nw.Middle.SetUp(a.Port, false))
	for deadline := time.Now().Add(hangTimeout / 10); ; { // until the kernel has noticed
		_, err := open(t, a.Namespace, fabric.Config{}).Connect(bounded(t), at(b.IPv4), nil)
		if errors.Is(err, fabric.ErrUnreachable) && strings.Contains(fmt.Sprint(err), "has no carrier") {
			break
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

// Nothing else would end the session within hangTimeout.
func TestADeadProcessOnThisHostIsNoticedAtOnce(t *testing.T) {
	t.Parallel()
	a := labtest.Pair(t, lab.LinkOptions{}).Hosts[0]
	child := labtest.Spawn(t, a.Namespace, lab.StartOptions{}, "serve")
	c := connect(t, open(t, a.Namespace, fabric.Config{Backend: "udp", PeerTimeout: time.Hour}), child.ReadLine())
	child.Kill()
	if err := c.shortEcho(bounded(t)); !errors.Is(err, fabric.ErrPeerLost) || !strings.Contains(err.Error(), "its process has ended") {
		t.Error(err)
	}
}
