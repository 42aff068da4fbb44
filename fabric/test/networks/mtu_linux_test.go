package networks

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// needJumbo skips where AF_XDP has no multi-buffer frames.
func needJumbo(t *testing.T) {
	t.Helper()
	if !agent.KernelAtLeast(6, 6) {
		t.Skip("jumbo frames by AF_XDP take Linux 6.6")
	}
}

func TestEveryMTU(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		for _, mtu := range []int{1280, 1450, 3000, 9000} {
			t.Run(fmt.Sprint(mtu), func(t *testing.T) {
				if mtu > 3000 {
					needJumbo(t)
				}
				a, b := upAll(t, labtest.Routed(t, 2, lab.LinkOptions{MTU: mtu}))
				for _, backend := range []string{"xdp", "auto"} {
					listener := server(t, b.Namespace, backend)
					c := dial(t, a.Namespace, backend, addr(b))
					c.expect(fast.sized(mtu))
					labtest.Must(t, c.endpoint.Close())
					labtest.Must(t, listener.Close())
				}
			})
		}
	})
}

// A router says that a packet is too big, and a bridge drops it in silence.
func TestNarrowMiddle(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		for name, build := range map[string]func(testing.TB, int, lab.LinkOptions) *lab.Network{"router": labtest.Routed, "bridge": labtest.Bridged} {
			t.Run(name, func(t *testing.T) {
				needJumbo(t)
				nw := build(t, 2, lab.LinkOptions{MTU: 9000})
				labtest.Segment(t, nw)
				a, b := upAll(t, nw)
				narrow := func(mtu int) {
					for _, h := range nw.Hosts {
						labtest.Must(t, nw.Middle.SetMTU(h.Port, mtu))
					}
				}
				// A veth drops what its other end cannot take, before any router sees it.
				if name == "router" {
					narrow = func(mtu int) { labtest.Must(t, nw.Middle.SetMTU(b.Port, mtu)) }
				}
				// Behind the bridge TCP stalls, so that bulk returns to UDP by itself.
				if narrow(4000); name == "router" {
					serverWithoutTCP(t, b.Namespace)
				} else {
					server(t, b.Namespace, "auto")
				}
				c := dial(t, a.Namespace, "auto", addr(b))
				c.expect(fast.within(1400, 4000))
				c.during(func() { narrow(1300) })
				c.expect(fast.within(1200, 1300))
			})
		}
	})
}

func TestOwnMTUChanges(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		needJumbo(t)
		a, b := upAll(t, labtest.Pair(t, lab.LinkOptions{}))
		server(t, b.Namespace, "auto")
		c := dial(t, a.Namespace, "auto", addr(b))
		for _, mtu := range []int{1500, 1280, 9000} {
			c.during(func() {
				labtest.Must(t, b.SetMTU(lab.Interface, mtu))
				labtest.Must(t, a.SetMTU(lab.Interface, mtu))
			})
			c.expect(fast.sized(mtu))
		}
	})
}
