package bulk

import (
	"errors"
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

func (s *session) everyOperation() {
	s.Helper()
	for _, size := range []int{8, 10_000, mib} {
		s.everyTransfer(size, 0)
	}
	s.everyTransfer(midChunk, 3000)
	for _, from := range s.ends {
		r, err := from.other.Alloc(8, rma.Write|rma.Atomic)
		labtest.Must(s, err)
		p, key := from.peer, r.Key()
		labtest.Must(s, p.WriteNotify(s.ctx, key, 0, []byte{5}, 0, nil))
		_, noticeErr := from.other.Recv(s.ctx, fabric.Match{}, nil)
		added, addErr := p.FetchAdd(s.ctx, key, 0, 2)
		swapped, swapErr := p.CompareSwap(s.ctx, key, 0, 7, 9)
		if labtest.Must(s, errors.Join(noticeErr, addErr, swapErr, p.Flush(s.ctx))); added != 5 || swapped != 7 {
			s.Fatalf("the atomics found %d and %d, want 5 and 7", added, swapped)
		}
	}
}

func TestTCPCarriesEverythingWithoutUDP(t *testing.T) {
	t.Parallel()
	for verdict, secret := range map[string][]byte{"drop": nil, "reject": secret} {
		t.Run(verdict, func(t *testing.T) {
			t.Parallel()
			n := labtest.Namespace(t, "host")
			r := newRelay(t, n)
			drop(t, n, "meta l4proto udp "+verdict)
			s := onLoopback(t, n, secret)
			// The first of these harms the connection that carries the session's packets.
			for _, h := range []harm{flip, reset} {
				for _, from := range s.ends {
					struck := r.plan(h, from.out, 500)
					s.start(from, fabric.OpWrite, 10_000, 0).succeeds()
					s.await(struck)
				}
			}
			s.everyOperation()
			if path := s.dialer.peer.Path(); path.Send != "tcp" || path.Receive != "tcp" ||
				!s.dialer.tells("tcp", "UDP had no answer") || !s.listener.tells("tcp", "dialled by TCP") {
				t.Error(s.describe())
			}
		})
	}
}

func TestUDPCarriesEverythingWithoutTCP(t *testing.T) {
	t.Parallel()
	for verdict, errno := range map[string]string{"drop": "timed out", "reject with tcp reset": "refused"} {
		t.Run(verdict, func(t *testing.T) {
			t.Parallel()
			n := labtest.Namespace(t, "host")
			mend := drop(t, n, "tcp dport 7000 "+verdict)
			s := onLoopback(t, n, nil)
			s.everyOperation()
			s.eventually("both sides say why", func() bool { return s.dialer.tells("udp", errno) && s.listener.tells("udp", errno) })
			mend()
			s.useTCP()
		})
	}
}

func TestEitherSideMayDeclineTCP(t *testing.T) {
	t.Parallel()
	for name, other := range map[string]string{"dialer": "listener", "listener": "dialer"} {
		for how, cfg := range map[string]fabric.Config{"off": {Options: options{"tcp_listen": "off"}}, "udp": {Backend: "udp"}} {
			t.Run(name+"-"+how, func(t *testing.T) {
				n, configs := labtest.Namespace(t, "host"), map[string]fabric.Config{name: cfg}
				listener := configs["listener"]
				listener.Listen = address
				s := connect(t, open(t, n, configs["dialer"]), open(t, n, listener), address)
				s.everyTransfer(midChunk, 0)
				s.eventually("the other says why", func() bool { return s.ends[other].tells("udp", "the peer declines TCP") })
				if how == "off" && !s.ends[name].tells("udp", "this side declines TCP") || s.dialer.Stats().SentTCP+s.dialer.Stats().ReceivedTCP > 0 {
					t.Error(s.describe())
				}
			})
		}
	}
}

// The reset that ends a subflow comes before the close frame, and is no fault.
func TestAClosedPeerBlamesNoConnection(t *testing.T) {
	t.Parallel()
	n := labtest.Namespace(t, "host")
	s := onLoopback(t, n, nil)
	s.useTCP()
	mend, closed := drop(t, n, "udp sport 7000 drop"), make(chan error)
	go func() { closed <- s.listener.peer.Close() }()
	s.eventually("the dialer has seen the reset", func() bool { return s.dialer.peer.Path().Bulk != "tcp" })
	mend()
	labtest.Must(t, <-closed)
	if s.await(s.dialer.peer.Done()); !s.dialer.tells("tcp") || !s.listener.tells("tcp") {
		t.Error(s.describe())
	}
}

func TestARailIsCutAndReturns(t *testing.T) {
	t.Parallel()
	const rail = "rail0"
	for name, cut := range map[string]func(*testing.T, *lab.Host) (mend func()){
		"silently": func(t *testing.T, h *lab.Host) func() { return drop(t, h.Namespace, "iifname "+rail+" drop") },
		"down": func(t *testing.T, h *lab.Host) func() {
			labtest.Must(t, h.SetUp(rail, false))
			return func() { labtest.Must(t, h.SetUp(rail, true)) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			nw := labtest.Pair(t, lab.LinkOptions{})
			a, b := nw.Hosts[0], nw.Hosts[1]
			labtest.Must(t, errors.Join(lab.Veth(a.Namespace, rail, b.Namespace, rail, lab.LinkOptions{}),
				a.AddAddr(rail, netip.MustParsePrefix("198.19.0.1/24")), b.AddAddr(rail, netip.MustParsePrefix("198.19.0.2/24"))))
			// The rail is slow, so that chunks are on it when it is cut.
			for _, h := range nw.Hosts {
				labtest.Run(t, h.Namespace, "tc", strings.Fields("qdisc add dev "+rail+" root tbf rate 50mbit burst 70k latency 200ms")...)
			}
			carried := func() uint64 {
				link, err := a.Netlink.LinkByName(rail)
				labtest.Must(t, err)
				return min(link.Attrs().Statistics.TxBytes, link.Attrs().Statistics.RxBytes)
			}
			at := netip.AddrPortFrom(b.IPv4, 7000).String()
			s := connect(t, open(t, a.Namespace, fabric.Config{Options: options{"rails": rail}}),
				open(t, b.Namespace, fabric.Config{Listen: at, Options: options{"rails": "198.19.0.2"}}), at)
			useRail := func() {
				before := carried()
				s.eventually("the rail carries bulk both ways", func() bool {
					s.everyTransfer(midChunk, 0)
					return carried() > before+256*kib && s.dialer.tells("tcp") && s.listener.tells("tcp")
				})
			}
			useRail()
			before := carried()
			under := []*transfer{s.start(s.dialer, fabric.OpWrite, 4*long, 0), s.start(s.dialer, fabric.OpRead, 4*long, 0), s.start(s.listener, fabric.OpSend, long, 0)}
			s.eventually("the transfers are on the rail", func() bool { return carried() > before+10*kib })
			mend := cut(t, a)
			for _, x := range under {
				x.succeeds()
			}
			s.eventually("the dialer says so", func() bool {
				s.everyTransfer(midChunk, 0)
				return s.dialer.tells("tcp", "the rail to 198.19.0.2:")
			})
			mend()
			useRail()
		})
	}
}

// An idle connection still has the old route's MTU, which is how a policy for UDP alone would look.
func TestASmallerMTUIsNotTakenForIPsec(t *testing.T) {
	t.Parallel()
	n := labtest.Namespace(t, "host")
	var log strings.Builder
	dialer := open(t, n, fabric.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	s := connect(t, dialer, open(t, n, fabric.Config{Listen: address}), address)
	s.useTCP()
	time.Sleep(150 * time.Millisecond) // for which the last check holds
	labtest.Run(t, n, "ip", strings.Fields("route replace local 127.0.0.1 dev lo table local mtu 9000")...)
	s.useTCP()
	if labtest.Must(t, dialer.Close()); strings.Contains(log.String(), "wraps UDP") {
		t.Error(&log)
	}
}
