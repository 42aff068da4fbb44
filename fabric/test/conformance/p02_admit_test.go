//go:build linux

package conformance

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
	"github.com/xfab-io/xfab/rma"
)

// earlyDialer stands between an engine and its back end, so that it can post
// accesses before the listener's answer, which the API never does.
type earlyDialer struct {
	transport.Backend
	transport.Events
	engine    *engine.Engine
	conn      transport.Conn
	completed bool
}

func newEarlyDialer(s *side) *earlyDialer {
	d, c := new(earlyDialer), &s.Config
	family, _, _ := strings.Cut(c.Backend, ":")
	open := transport.Lookup(family)
	if open == nil {
		open = udp.Open
	}
	var err error
	d.engine, err = engine.New(engine.Config{Now: mono.Now(), Backend: transport.Config{
		Name: c.Backend, Device: c.Device, Secret: c.Secret, Options: c.Options, PeerTimeout: s.Time(5e9),
	}}, func(cfg transport.Config) (transport.Backend, error) {
		d.Backend, err = open(cfg)
		return d, err
	})
	s.Must(err)
	return d
}

func (d *earlyDialer) Dial(to netip.AddrPort, ev transport.Events) (_ transport.Conn, err error) {
	d.Events = ev
	d.conn, err = d.Backend.Dial(to, d)
	return d.conn, err
}

func (d *earlyDialer) Completed(*transport.RMA) { d.completed = true }

func (d *earlyDialer) pollUntil(s *side, what string, holds func() bool) {
	s.Eventually(what, func() bool {
		d.engine.Poll()
		d.engine.Transmit()
		return holds()
	})
}

func (d *earlyDialer) access(s *side, verb transport.Verb, key rma.Key) error {
	op := transport.RMA{Verb: verb, Operand: 1}
	if op.Ref, _, _ = (*region.Key)(&key).Parts(); verb.Needs() != region.Atomic {
		op.Buf = pattern(1, 8)
	}
	d.completed = false
	d.conn.Post(&op)
	d.pollUntil(s, "the access has ended", func() bool { return d.completed })
	return op.Err
}

func TestP02NoAccessBeforeAdmitHasAccepted(t *testing.T) {
	play(t, func(s *side) {
		s.Config.Admit = func(*fabric.Peer) ([]byte, error) {
			s.Say("deciding")
			s.Await("tried")
			return nil, nil
		}
		s.Listen()
		// The XDP program, where there is one, answers for memory from Alloc.
		r, err := s.E.Alloc(4*kib, all)
		s.Must(err)
		s.Say("key", r.Key())
		s.Await("admitted")
		multiproc.Equal(s, "the word", region.FetchAdd(r.Bytes(), 0), 1)
	}, func(s *side) {
		d, key := newEarlyDialer(s), s.Key("key")
		defer func() { s.Must(d.Close()) }()
		var admitted bool
		d.engine.Root().Connect([]netip.AddrPort{netip.MustParseAddrPort(s.Address(0))}, "", nil, func(_ *engine.Peer, err error) {
			admitted = err == nil
		})
		d.pollUntil(s, "Admit runs", func() bool { return s.Heard("deciding") })
		for range 3 { // the first accesses may go before AF_XDP is proven
			for verb := transport.Write; verb <= transport.CompareSwap; verb++ {
				if err := d.access(s, verb, key); !errors.Is(err, rma.ErrBadKey) {
					s.Errorf("an access with verb %d before admission gave %v", verb, err)
				}
			}
		}
		s.Say("tried")
		d.pollUntil(s, "the dialer is admitted", func() bool { return admitted })
		s.Must(d.access(s, transport.FetchAdd, key))
		s.Say("admitted")
	})
}
