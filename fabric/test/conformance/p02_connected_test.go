//go:build linux

package conformance

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
)

// Promise 2: connected means usable.

func TestP02DialerCanUseThePeerAtOnce(t *testing.T) {
	run(t, target(64*kib), func(s *side) {
		key := s.Key("key")
		useRegion(s, s.Dial(), key)
		s.Ping(s.Dial())
	})
}

func TestP02ListenerCanUseThePeerAtOnce(t *testing.T) {
	run(t, func(s *side) {
		s.Listen()
		key := s.Key("key")
		p := s.Accept()
		useRegion(s, p, key)
		s.Ping(p)
	}, func(s *side) {
		s.Open()
		s.Share("key", make([]byte, 64*kib), all)
		s.Echo()
		s.Dial()
	})
}

func TestP02HelloAndReplyAreTraded(t *testing.T) {
	run(t, func(s *side) {
		s.Config.Admit = func(p *fabric.Peer) ([]byte, error) { return pattern(2, len(p.Hello())), nil }
		s.Listen()
		for _, n := range []int{0, 1, s.E.Limits().MaxHello} {
			s.Same("the hello", s.Accept().Hello(), pattern(1, n))
		}
	}, func(s *side) {
		s.Open()
		for _, n := range []int{0, 1, s.E.Limits().MaxHello} {
			s.Same("the reply", s.Connect(s.Address(0), pattern(1, n)).Hello(), pattern(2, n))
		}
	})
}

func TestP02EveryMessageCarriesItsPeer(t *testing.T) {
	const connections = 3
	client := func(s *side) {
		s.Open()
		s.Go(connections, func(i int) {
			p, name := s.Dial(), []byte(multiproc.Name("client", s.Index*connections+i))
			s.Send(p, 0, name)
			multiproc.Equal(s, "the sender", s.Expect(fabric.Match{From: p}, name).From, p)
		})
	}
	run(t, func(s *side) {
		s.Listen()
		buf, seen := make([]byte, 64), map[*fabric.Peer]bool{}
		for range 2 * connections {
			m, err := s.E.Recv(s.Ctx, anything, buf)
			s.Must(err)
			seen[m.From] = true
			s.Send(m.From, 0, buf[:m.Len])
		}
		multiproc.Equal(s, "the number of distinct peers", len(seen), 2*connections)
	}, client, client)
}

func TestP02AddressesAreRealOnes(t *testing.T) {
	check := func(s *side, what, text string) {
		addr, err := netip.ParseAddrPort(text)
		if err != nil || addr.Port() == 0 || addr.Addr().IsUnspecified() || addr.Addr().IsLoopback() != s.Loopback() {
			s.Errorf("%s is %q, which the other side cannot dial", what, text)
		}
	}
	run(t, func(s *side) {
		if s.Lab {
			s.Config.Listen = ":0"
		}
		p := s.Accept()
		check(s, "the endpoint's address", s.E.Addr())
		check(s, "the dialer's address", p.Addr())
	}, func(s *side) {
		multiproc.Equal(s, "the listener's address", s.Dial().Addr(), s.Address(0))
	})
}

func TestP02SelfIsAPeer(t *testing.T) {
	run(t, func(s *side) {
		s.Open()
		self := s.E.Self()
		useRegion(s, self, s.Register(make([]byte, mib), all).Key())
		for _, n := range sizes {
			s.Q.Post(fabric.Op{Kind: fabric.OpSend, Peer: self, Buf: pattern(n, n)})
			multiproc.Equal(s, "the sender", s.Expect(anything, pattern(n, n)).From, self)
			s.Succeed(1)
		}
	})
}

func TestP02ServicesSharePortAndRegionsButNotMessages(t *testing.T) {
	run(t, func(s *side) {
		target(kib)(s)
		service, err := s.E.Service("store", nil)
		s.Must(err)
		s.Say("service", service.Addr())
		s.Await("sent")
		if _, found, _ := s.E.Probe(anything); found {
			s.Error("the endpoint sees its service's message")
		}
		m, err := service.Recv(s.Ctx, anything, nil)
		s.Must(err)
		multiproc.Equal(s, "the tag", m.Tag, 7)
		s.Must(service.Close())
	}, func(s *side) {
		multiproc.Equal(s, "the service's address", multiproc.Hear[string](s, "service"), s.Address(0)+"/store")
		plain, p := s.Dial(), s.Connect(s.Address(0)+"/store", nil)
		_, err := s.E.Connect(s.Ctx, s.Address(0)+"/absent", nil)
		s.Refused(err, fabric.ErrRefused, "absent")
		useRegion(s, p, s.Key("key"))
		s.Send(p, 7, nil)
		s.Must(p.Flush(s.Ctx))
		s.Say("sent")
		s.Fails(s.Ended(p), fabric.ErrPeerClosed)
		s.Ping(plain)
	})
}

// Without this, the suite could pass on a fallback and prove nothing of the back end.
func TestP02TrafficTakesTheBackEndAskedFor(t *testing.T) {
	run(t, target(kib), func(s *side) {
		p, want := s.Dial(), s.Backend
		switch {
		case s.TC:
			s.Eventually("packets come by the ring", func() bool {
				s.Ping(p)
				return p.Path().Receive == "ring" && p.Stats().ReceivedRing > 0
			})
			return
		case want == "auto" && s.Lab:
			want = "xdp"
		case want == "auto":
			want = "" // it depends on the host
		}
		s.Eventually("the path is "+want, func() bool {
			s.Ping(p)
			path, stats := p.Path(), p.Stats()
			counted := want != "xdp" || stats.SentXDP > 0 && stats.ReceivedXDP > 0
			return counted && path.Send != "" && strings.Contains(path.Send, want) && strings.Contains(path.Receive, want)
		})
		s.Log(p.Path())
	})
}
