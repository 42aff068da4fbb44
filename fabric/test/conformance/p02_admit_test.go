//go:build linux

package conformance

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/poller"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/shm"
	"github.com/xfab-io/xfab/fabric/internal/transport/tcp"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
	"github.com/xfab-io/xfab/rma"
)

// earlyDialer stands between an engine and its back end, so that it can post
// accesses before the listener's answer, which the API never does.
type earlyDialer struct {
	transport.Transport
	transport.Events
	engine    *engine.Engine
	conn      transport.Conn
	sleeper   *poller.Set
	connected bool
	completed bool
	received  int
	// afterHello is sent as soon as the engine has said hello.
	afterHello []byte
}

func newEarlyDialer(s *side) *earlyDialer {
	d, c := new(earlyDialer), &s.Config
	family, _, _ := strings.Cut(c.Backend, ":")
	open := transport.Lookup(family)
	if family == "tcp" {
		open = tcp.Open
	} else if open == nil {
		open = shm.Over(udp.Open)
	}
	sleeper, err := poller.New()
	s.Must(err)
	d.sleeper = sleeper
	d.engine, err = engine.New(engine.Config{Now: mono.Now(), Transport: transport.Config{
		Name: c.Backend, Device: c.Device, Secret: c.Secret, Options: c.Options, PeerTimeout: s.Time(5e9), Poller: sleeper,
	}}, func(cfg transport.Config) (transport.Transport, error) {
		d.Transport, err = open(cfg)
		return d, err
	})
	s.Must(err)
	return d
}

func (d *earlyDialer) Dial(to netip.AddrPort, ev transport.Events) (_ transport.Conn, err error) {
	d.Events = ev
	d.conn, err = d.Transport.Dial(to, d)
	return d.conn, err
}

func (d *earlyDialer) Move(to transport.Conn) {
	d.conn = to
	d.Events.(transport.Mover).Move(to)
}

func (d *earlyDialer) Connected() {
	d.connected = true
	if d.Events.Connected(); d.afterHello != nil {
		d.conn.Send(d.afterHello, nil)
	}
}

func (d *earlyDialer) Received(b []byte) int {
	d.received += len(b)
	return d.Events.Received(b)
}

func (d *earlyDialer) Completed(op *transport.RMA) {
	if d.completed = true; op.Owner != nil {
		d.Events.Completed(op)
	}
}

// requestFrame is the engine's frame for an access to the first word.
func requestFrame(verb transport.Verb, ref region.Ref) []byte {
	const frameWrite = 18 // the other verbs follow
	b := []byte{frameWrite + byte(verb-transport.Write), 0, 0, 0, 0, 8}
	if verb == transport.CompareSwap {
		b = append(b, 0)
	}
	b = append(append(binary.LittleEndian.AppendUint32(b, ref.ID), ref.Token[:]...), 0)
	if verb == transport.Write {
		b = append(b, pattern(1, 8)...)
	}
	b[2] = byte(len(b) - 4)
	return b
}

func (d *earlyDialer) pollUntil(s *side, what string, holds func() bool) {
	s.Eventually(what, func() bool {
		d.engine.Poll()
		d.engine.Flush()
		return holds()
	})
}

// refused has the transport take an access. Hardware must refuse it, and a direct request must go unanswered.
func (d *earlyDialer) refused(s *side, verb transport.Verb, ref region.Ref) {
	op := transport.RMA{Verb: verb, Ref: ref, Operand: 1, Alone: true}
	if verb.Needs() != region.Atomic {
		op.Buf = pattern(1, 8)
	}
	d.completed = false
	d.pollUntil(s, "the transport takes the access", func() bool { return d.connected && d.conn.(transport.RMAConn).Post(&op) })
	enough := d.conn.Info().Retransmits + 4 // for the XDP program, and then for the process
	d.pollUntil(s, "the access has ended, or was repeated", func() bool { return d.completed || d.conn.Info().Retransmits >= enough })
	if d.completed && !errors.Is(op.Err, rma.ErrBadKey) || op.Buf != nil && !bytes.Equal(op.Buf, pattern(1, 8)) {
		s.Errorf("an access with verb %d before admission gave %v", verb, op.Err)
	}
}

func TestP02NoAccessBeforeAdmitHasAccepted(t *testing.T) {
	run(t, func(s *side) {
		over := make(chan struct{})
		defer close(over)
		s.Config.Admit = func(p *fabric.Peer) ([]byte, error) {
			if len(p.Hello()) > 0 {
				<-over
				return nil, errors.New("too eager")
			}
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
		d, key := newEarlyDialer(s), region.Key(s.Key("key"))
		defer d.sleeper.Close()
		defer func() { s.Must(d.Close()) }()
		ref, _, _ := key.Parts()
		var peer *engine.Peer
		var failure error
		dial := func(hello, afterHello []byte) *engine.Dial {
			peer, failure, d.connected, d.afterHello = nil, nil, false, afterHello
			return d.engine.Root().Connect([]netip.AddrPort{netip.MustParseAddrPort(s.Address(0))}, "", hello, func(p *engine.Peer, err error) {
				peer, failure = p, err
			})
		}
		for verb := transport.Write; verb <= transport.CompareSwap; verb++ {
			dial([]byte("eager"), requestFrame(verb, ref))
			d.pollUntil(s, "the dialer is cut off", func() bool { return failure != nil })
			if !errors.Is(failure, fabric.ErrPeerLost) || d.received > 0 {
				s.Errorf("a frame with verb %d before admission got %d bytes, and %v", verb, d.received, failure)
			}
		}

		direct := s.Config.Backend == "xdp" && s.Config.Secret == nil
		for verb := transport.Write; verb <= transport.CompareSwap; verb++ {
			if deviceServes(s.Config.Backend, verb.Needs()) || direct && verb != transport.Write {
				attempt := dial([]byte("eager"), nil)
				d.refused(s, verb, ref)
				attempt.Cancel(context.Canceled)
				d.pollUntil(s, "the access has ended", func() bool { return d.completed })
			}
		}

		dial(nil, nil)
		d.pollUntil(s, "the dialer is admitted", func() bool { return peer != nil })
		add := &engine.Op{Request: engine.Request{Kind: engine.FetchAdd, Peer: peer, Key: key, Operand: 1}}
		d.engine.Root().Post(add)
		d.pollUntil(s, "the access has ended", func() bool { return !add.Pending() })
		s.Must(add.Err)
		s.Say("admitted")
	})
}
