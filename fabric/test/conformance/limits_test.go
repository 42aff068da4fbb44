//go:build linux

package conformance

import (
	"cmp"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/rma"
)

// Whatever passes a stated limit is refused at once, with the limit in the message.

func overLimit(s *side, limit int, try func() error) {
	s.Helper()
	var err error
	s.Within(s.Time(time.Second), "the refusal", func() { err = try() })
	s.Refused(err, fabric.ErrLimit)
	spellings := []string{strconv.Itoa(limit)}
	for shift, unit := range map[int]string{10: " KiB", 20: " MiB", 30: " GiB"} {
		if limit%(1<<shift) == 0 {
			spellings = append(spellings, strconv.Itoa(limit>>shift)+unit)
		}
	}
	text := strings.ReplaceAll(err.Error(), ",", "")
	if !regexp.MustCompile(`[ (](` + strings.Join(spellings, "|") + `)\b`).MatchString(text) {
		s.Errorf("%q does not state the limit of %d", err, limit)
	}
}

func TestLimitsAreTheDocumentedOnes(t *testing.T) {
	run(t, func(s *side) {
		s.Config.PeerTimeout = 0
		s.Open()
		got := s.E.Limits()
		multiproc.Equal(s, "Limits", got, fabric.Limits{
			MaxEager: 16 * kib, MaxSize: 1 << 30, MaxPieces: 65536, MaxHello: kib, MaxPeers: 4096, MaxRegions: 65536,
			Budget: 256 * mib, PeerTimeout: 5 * time.Second, Encrypted: s.Secret != nil,
			MaxQueued: got.MaxQueued, CoherentAtomics: got.CoherentAtomics || !s.Hardware(),
		})
	})
}

func TestLimitOnSize(t *testing.T) {
	run(t, target(kib), func(s *side) {
		p, limits := s.Dial(), s.E.Limits()
		key := forge(s, s.Key("key"), all, 1<<40)
		huge, err := syscall.Mmap(-1, 0, limits.MaxSize+1, syscall.PROT_NONE, syscall.MAP_ANON|syscall.MAP_PRIVATE|syscall.MAP_NORESERVE)
		s.Must(err)
		overLimit(s, limits.MaxSize, func() error { return p.Send(s.Ctx, 0, huge) })
		overLimit(s, limits.MaxSize, func() error { return p.Write(s.Ctx, key, 0, huge) })
		overLimit(s, limits.MaxSize, func() error { return p.Read(s.Ctx, key, 0, huge) })
		overLimit(s, limits.MaxEager, func() error { return p.WriteNotify(s.Ctx, key, 0, nil, 0, huge[:limits.MaxEager+1]) })
		s.Ping(p)
	})
}

func TestLimitOnHelloAndReply(t *testing.T) {
	run(t, func(s *side) {
		s.Config.Admit = func(*fabric.Peer) ([]byte, error) { return make([]byte, kib+1), nil }
		s.Listen()
	}, func(s *side) {
		s.Open()
		addr, limit := s.Address(0), s.E.Limits().MaxHello
		for _, hello := range [][]byte{make([]byte, limit+1), nil} {
			overLimit(s, limit, func() error {
				_, err := s.E.Connect(s.Ctx, addr, hello)
				return err
			})
		}
	})
}

func TestLimitOnPeers(t *testing.T) {
	const limit = 3
	fill := func(s *side) {
		var first *fabric.Peer
		for range limit {
			first = cmp.Or(first, s.Dial())
		}
		overLimit(s, limit, func() error {
			_, err := s.E.Connect(s.Ctx, s.Address(0), nil)
			return err
		})
		s.Ping(first)
		s.Must(first.Close())
		s.Eventually("there is room again", func() bool {
			_, err := s.E.Connect(s.Ctx, s.Address(0), nil)
			if err != nil {
				s.Refused(err, fabric.ErrLimit)
			}
			return err == nil
		})
	}
	limited := func(part func(*side)) func(*side) {
		return func(s *side) {
			s.Config.MaxPeers = limit
			part(s)
		}
	}
	t.Run("listener", func(t *testing.T) { run(t, limited(target(kib)), fill) })
	t.Run("dialer", func(t *testing.T) { run(t, target(kib), limited(fill)) })
}

func TestLimitOnRegions(t *testing.T) {
	run(t, func(s *side) {
		s.Open()
		mem, limit := make([]byte, 8), s.E.Limits().MaxRegions
		var last *rma.Region
		for range limit {
			last = s.Register(mem, rma.Read)
		}
		overLimit(s, limit, func() error {
			_, err := s.E.Register(mem, rma.Read)
			return err
		})
		overLimit(s, limit, func() error {
			_, err := s.E.Alloc(8, rma.Read)
			return err
		})
		s.Must(last.Close())
		s.Register(mem, rma.Read)
	})
}

func TestLimitOnAQueue(t *testing.T) {
	run(t, func(s *side) {
		s.Open()
		limit := s.E.Limits().MaxQueued
		for range limit {
			s.Q.Post(fabric.Op{Kind: fabric.OpRecv})
		}
		overLimit(s, limit, func() error {
			s.Q.Post(fabric.Op{Kind: fabric.OpRecv})
			return s.Take(1)[0].Err
		})
	})
}
