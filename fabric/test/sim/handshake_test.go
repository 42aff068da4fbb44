package sim

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
)

func isType(kind wire.Type) func(Packet) bool {
	return func(p Packet) bool { return wire.Type(p.Data[2]) == kind }
}

func TestFailedDialsSayWhy(t *testing.T) {
	for _, c := range []struct {
		name, ours, theirs string
		spoil              func(*Process)
		kind               error
		says               string
		prompt             bool
	}{
		{"closed port", "", "", (*Process).Kill, transport.ErrRefused, "nothing listens at 10.0.0.2:7640", true},
		{"silence", "", "", func(p *Process) { p.Pause(time.Hour) }, transport.ErrUnreachable, "UDP port 7640", false},
		{"no secret", "", "x", nil, transport.ErrAuth, "this side has none", true},
		{"needless secret", "x", "", nil, transport.ErrAuth, "10.0.0.2:7640 has none", true},
		{"wrong secret", "x", "y", nil, transport.ErrAuth, "a different secret", true},
		{"no AF_XDP", "", "", func(p *Process) { p.Host.XDP = false }, transport.ErrUnsupported, "cannot reach this side by AF_XDP", true},
	} {
		s := newTestbed(t)
		s.secret = c.ours
		a := s.start("auto")
		s.secret = c.theirs
		b := s.start("xdp")
		if c.spoil != nil {
			c.spoil(b)
		}
		s.record()
		_, err := s.dial(a, b.Host.Addr)
		if !errors.Is(err, c.kind) || !strings.Contains(err.Error(), c.says) || c.prompt && len(s.sent) > 4 {
			t.Errorf("%s: %v, after %d packets", c.name, err, len(s.sent))
		}
	}
}

// Whatever is replayed, at once or later and from wherever, makes no session and
// no second effect, and no stranger gets more than it sent.
func TestReplaysAreHarmless(t *testing.T) {
	for _, secret := range []string{"", "a secret"} {
		s := newTestbed(t)
		s.secret = secret
		a, b, stranger := s.start("auto"), s.start("auto"), s.NewHost()
		s.record()
		peer := s.connect(a, b)
		key, word := s.expose(b, 8)
		s.call(a, engine.Request{Kind: engine.FetchAdd, Peer: peer, Key: key, Operand: 1})
		heard := slices.DeleteFunc(s.sent, func(p Packet) bool { return p.To != b.Host })

		replay := func(routes int) {
			for _, p := range heard {
				for _, from := range []*Host{a.Host, stranger} {
					s.record()
					s.Deliver(0, Packet{From: from, To: b.Host, Source: from.Addr, Data: p.Data})
					s.Run(100*time.Microsecond, nil)
					size := 0
					for _, answer := range s.sent {
						if answer.To == stranger {
							size += len(answer.Data)
						}
					}
					if size > len(p.Data) || b.Port.Routes() != routes || word[0] != 1 {
						t.Fatalf("replaying type %d gave %d bytes for %d, %d sessions and a count of %d",
							p.Data[2], size, len(p.Data), b.Port.Routes(), word[0])
					}
				}
			}
		}
		replay(1)
		a.Do(func() { peer.Close(func(error) {}) })
		for _, wait := range []time.Duration{time.Second, 10 * time.Second, time.Minute} {
			s.Run(wait, nil)
			replay(0)
		}
	}
}

func TestASecretHidesDataAndGuardsResets(t *testing.T) {
	for _, secret := range []string{"", "a secret"} {
		s := newTestbed(t)
		s.secret = secret
		a, b := s.start("auto"), s.start("auto")
		peer := s.connect(a, b)
		key, _ := s.expose(b, 64)
		s.record()
		s.call(a, engine.Request{Kind: engine.Write, Peer: peer, Key: key, Buf: []byte("confidential")})
		shown := slices.ContainsFunc(s.sent, func(p Packet) bool { return bytes.Contains(p.Data, []byte("confidential")) })

		h, _ := wire.ParseHeader(s.sent[0].Data)
		forged := wire.AppendChecksum(wire.Header{Type: wire.Reset, Session: h.Session.Other()}.Append(nil))
		s.Deliver(0, Packet{From: b.Host, To: a.Host, Source: b.Host.Addr, Data: forged})
		s.Run(time.Millisecond, nil)
		if want := secret == ""; shown != want || (peer.Err() != nil) != want {
			t.Errorf("secret %q: the data showed: %v; after a forged reset: %v", secret, shown, peer.Err())
		}
	}
}

// A packet that was sent from elsewhere must not turn a transfer on that address.
func TestAnAddressMustAnswerBeforeItIsUsed(t *testing.T) {
	s := newTestbed(t)
	a, b, victim := s.start("auto"), s.start("auto"), s.NewHost()
	peer := s.connect(a, b)
	key, _ := s.expose(b, 1<<20)
	claimed, got := 0, 0
	s.Tap = func(p *Packet) bool {
		if p.From == a.Host {
			p.Source = victim.Addr
			claimed += len(p.Data)
		} else if p.To == victim {
			got += len(p.Data)
		}
		return true
	}
	op := s.call(a, engine.Request{Kind: engine.Read, Peer: peer, Key: key, Buf: make([]byte, 1<<20)})
	if op.Err != nil || got == 0 || got > claimed {
		t.Errorf("%v; the victim got %d bytes for %d", op.Err, got, claimed)
	}
}

func withVersion(packet []byte, version byte) []byte {
	packet[1] = version
	return wire.AppendChecksum(packet[:len(packet)-wire.ChecksumSize])
}

func TestADialerOfAnotherVersionIsRefusedInWordsThatItKnows(t *testing.T) {
	for theirs, answer := range map[byte]byte{wire.Version - 1: wire.Version - 1, wire.Version + 1: wire.Version} {
		s := newTestbed(t)
		listener, dialer := s.start("auto"), s.NewHost()
		hello := wire.AppendChecksum(wire.AppendHello(wire.Header{Type: wire.Hello, Session: 43}.Append(nil), false))
		s.record()
		s.Deliver(0, Packet{From: dialer, To: listener.Host, Source: dialer.Addr, Data: withVersion(hello, theirs)})
		s.Run(time.Millisecond, nil)
		want := wire.Header{Type: wire.Refuse, Flags: wire.ToSocket, Session: 42}.Append(nil)
		want = withVersion(wire.AppendChecksum(append(want, byte(wire.RefuseVersion), wire.Version)), answer)
		if len(s.sent) != 1 || !bytes.Equal(s.sent[0].Data, want) {
			t.Errorf("version %d was answered with %v", theirs, s.sent)
		}
	}
}

func TestAListenerOfAnotherVersionIsNamed(t *testing.T) {
	// Version 1 refuses in its own header, and later ones in the dialer's.
	for theirs, body := range map[byte][]byte{1: {byte(wire.RefuseVersion)}, 3: {byte(wire.RefuseVersion), 3}} {
		s := newTestbed(t)
		dialer, listener := s.start("auto"), s.NewHost()
		s.Tap = func(p *Packet) bool {
			h, _ := wire.ParseHeader(p.Data)
			refusal := wire.AppendChecksum(append(wire.Header{Type: wire.Refuse, Session: h.Session.Other()}.Append(nil), body...))
			s.Deliver(0, Packet{From: listener, To: dialer.Host, Source: listener.Addr, Data: withVersion(refusal, min(theirs, wire.Version))})
			return false
		}
		start := s.Now()
		_, err := s.dial(dialer, listener.Addr)
		want := fmt.Sprintf("speaks version %d of the protocol, and this side version 2", theirs)
		if !errors.Is(err, transport.ErrUnsupported) || !strings.Contains(err.Error(), want) || s.Now().Sub(start) > time.Millisecond {
			t.Errorf("after %v: %v", s.Now().Sub(start), err)
		}
	}
}

func TestALostAcceptFollowsTheDialerToANewPort(t *testing.T) {
	for _, secret := range []string{"", "a secret"} {
		s := newTestbed(t)
		s.secret = secret
		dialer, listener := s.start("udp"), s.start("udp")
		first := dialer.Host.Addr
		s.Tap = func(p *Packet) bool {
			if !isType(wire.Accept)(*p) || dialer.Host.Addr != first {
				return true
			}
			dialer.Host.Addr = netip.AddrPortFrom(first.Addr(), first.Port()+1)
			return false
		}
		if _, err := s.dial(dialer, listener.Host.Addr); err != nil || dialer.Host.Addr == first {
			t.Errorf("with the secret %q, from %v: %v", secret, dialer.Host.Addr, err)
		}
	}
}

// Any endpoint with the Secret resets a session that it does not know, for whoever shows it a header.
func TestAResetFromAnotherHolderOfTheSecretIsRefused(t *testing.T) {
	s := newTestbed(t)
	s.secret = "a secret"
	a, b, other, spy := s.start("udp"), s.start("udp"), s.start("udp"), s.NewHost()
	peer := s.connect(a, b)
	key, _ := s.expose(b, 8)
	write := engine.Request{Kind: engine.Write, Peer: peer, Key: key, Buf: make([]byte, 8)}
	s.record()
	s.call(a, write)
	seen := s.sent[0].Data
	s.record()
	s.Deliver(0, Packet{From: spy, To: other.Host, Source: spy.Addr, Data: seen})
	s.Run(time.Millisecond, nil)
	reset := s.sent[slices.IndexFunc(s.sent, isType(wire.Reset))]
	s.Deliver(0, Packet{From: b.Host, To: a.Host, Source: b.Host.Addr, Data: reset.Data})
	if s.Run(time.Millisecond, nil); peer.Err() != nil {
		t.Fatal(peer.Err())
	}

	b.Kill()
	if _, err := b.Host.Start(b.Config()); err != nil {
		t.Fatal(err)
	}
	if start, op := s.Now(), s.call(a, write); !errors.Is(op.Err, transport.ErrPeerLost) || s.Now().Sub(start) > time.Millisecond {
		t.Errorf("a restart showed after %v, as %v", s.Now().Sub(start), op.Err)
	}
}
