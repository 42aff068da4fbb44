//go:build linux

package conformance

import (
	"errors"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/rma"
)

// Promise 9: errors explain. Side.Fails checks every error in this suite for
// its type and for being of one kind only; these tests cover what remains.

func TestP09ErrorNamesOperationPeerDeviceAndCause(t *testing.T) {
	run(t, target(kib), func(s *side) {
		p, key := s.Dial(), s.Key("key")
		bad := editKey(s, key, func(b []byte) { b[keyTokenAt] ^= 1 })
		for _, kind := range []fabric.OpKind{fabric.OpWrite, fabric.OpWriteNotify, fabric.OpRead, fabric.OpFetchAdd, fabric.OpCompareSwap} {
			s.Q.Post(fabric.Op{Kind: kind, Peer: p, Key: bad, Buf: make([]byte, 8)})
			op := s.Fails(s.Take(1)[0].Err, rma.ErrBadKey, kind.String(), p.Addr(), p.Path().Device, "key")
			multiproc.Equal(s, "Op", op.Op, kind.String())
			multiproc.Equal(s, "Addr", op.Addr, p.Addr())
			if op.Device == "" || op.Device != p.Path().Device {
				s.Errorf("%q names the device %q, and the path %q", op, op.Device, p.Path().Device)
			}
		}
	})
}

func TestP09ErrorNamesTheRemedy(t *testing.T) {
	run(t, func(s *side) {
		s.Listen()
		s.Share("key", make([]byte, kib), rma.Read)
	}, func(s *side) {
		p, key := s.Dial(), s.Key("key")
		s.Refused(p.Write(s.Ctx, key, 0, []byte{1}), rma.ErrDenied, "; ")
		s.Refused(p.Read(s.Ctx, key, kib, []byte{1}), rma.ErrRange, "; ")
		s.Refused(p.Read(s.Ctx, editKey(s, key, func(b []byte) { b[keyTokenAt] ^= 1 }), 0, []byte{1}), rma.ErrBadKey, "; ")
	})
}

func TestP09WrongOrMissingSecretIsErrAuth(t *testing.T) {
	const secret = "what the two sides must share"
	// listening reports whether the back end takes a Secret, which hardware must not: it cannot encrypt.
	listening := func(s *side, secret []byte) bool {
		s.Config.Secret = secret
		if s.Hardware() && secret != nil {
			_, err := fabric.Open(s.Config)
			s.Refused(err, fabric.ErrUnsupported, "ecret")
			return false
		}
		s.Config.Admit = func(p *fabric.Peer) ([]byte, error) {
			if string(p.Hello()) != "right" {
				s.Error("Admit saw a dialer that had not proved the secret")
			}
			return nil, nil
		}
		s.Listen()
		multiproc.Equal(s, "Limits.Encrypted", s.E.Limits().Encrypted, secret != nil)
		return true
	}
	run(t, func(s *side) {
		if listening(s, []byte(secret)) {
			s.Echo()
		}
	}, func(s *side) { listening(s, nil) }, func(s *side) {
		if s.Hardware() {
			return
		}
		for _, try := range []struct {
			secret []byte
			side   int
		}{{nil, 0}, {[]byte(secret + "!"), 0}, {[]byte(secret), 1}} {
			s.Config.Secret = try.secret
			s.Open()
			addr := s.Address(try.side)
			s.Within(s.Config.PeerTimeout/10, "failing to authenticate", func() {
				_, err := s.E.Connect(s.Ctx, addr, []byte("wrong"))
				s.Refused(err, fabric.ErrAuth, addr, "ecret")
			})
			s.Must(s.E.Close())
		}
		s.Open()
		s.Ping(s.Connect(s.Address(0), []byte("right")))
	})
}

func TestP09OpenExplainsABadConfig(t *testing.T) {
	run(t, func(s *side) {
		try := func(word string, edit func(*fabric.Config)) error {
			cfg := s.Config
			edit(&cfg)
			e, err := fabric.Open(cfg)
			if err == nil {
				_ = e.Close()
			}
			if op, ok := errors.AsType[*fabric.OpError](err); !ok || op.Op != "open" || !strings.Contains(err.Error(), word) {
				s.Errorf("got the error %v, want an OpError of open that names %q", err, word)
			}
			return err
		}
		_ = try("carrier-pigeon", func(c *fabric.Config) { c.Backend = "carrier-pigeon" })
		_ = try("no-such-option", func(c *fabric.Config) { c.Options = map[string]string{"no-such-option": "1"} })
		_ = try("nodevice9", func(c *fabric.Config) { c.Device = "nodevice9" })
		_ = try("99999", func(c *fabric.Config) { c.Listen = ":99999" })
		s.Listen()
		_, port, _ := net.SplitHostPort(s.E.Addr())
		_ = try(port, func(c *fabric.Config) { c.Listen = s.E.Addr() })
		for _, name := range []string{"verbs", "gni"} {
			if !slices.Contains(fabric.Backends(), name) {
				s.Refused(try(name, func(c *fabric.Config) { c.Backend = name }), fabric.ErrUnsupported)
			}
		}
	})
}

func TestP09PeersTextStaysText(t *testing.T) {
	run(t, func(s *side) {
		s.Config.Admit = func(*fabric.Peer) ([]byte, error) { return nil, errors.New("go\n\x1b[2Jaway %s\x00") }
		s.Listen()
	}, func(s *side) {
		s.Open()
		_, err := s.E.Connect(s.Ctx, s.Address(0), nil)
		s.Refused(err, fabric.ErrRejected, "away %s")
	})
}
