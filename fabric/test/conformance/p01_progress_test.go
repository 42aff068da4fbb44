//go:build linux

package conformance

import (
	"errors"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/rma"
)

// Promise 1: progress is automatic.

func TestP01SleeperAcceptsPeers(t *testing.T) {
	run(t, func(s *side) {
		s.Listen()
		s.Await("connected")
		multiproc.Equal(s, "the number of peers", len(s.E.Peers()), 3)
	}, func(s *side) {
		for range 3 {
			p := s.Dial()
			s.Send(p, 0, nil)
			s.Must(p.Flush(s.Ctx))
		}
		s.Say("connected")
	})
}

func TestP01SleeperServesRMA(t *testing.T) {
	run(t, func(s *side) {
		s.Listen()
		s.Share("key", make([]byte, mib), all)
	}, func(s *side) {
		p := s.Dial()
		for range 2 {
			useRegion(s, p, s.Key("key"))
			s.Linger() // the target falls asleep again
		}
	})
}

// useRegion checks every kind of RMA on a region, and overwrites it.
func useRegion(s *side, p *fabric.Peer, key rma.Key) {
	s.Helper()
	want, got := pattern(rand.Int(), int(key.Len())), make([]byte, key.Len())
	s.Must(p.Write(s.Ctx, key, 0, want))
	s.Must(p.Read(s.Ctx, key, 0, got))
	s.Same("what was read back", got, want)
	first := word(want, 0)
	multiproc.Equal(s, "the word fetched", s.FetchAdd(p, key, 0, 5), first)
	old, err := p.CompareSwap(s.Ctx, key, 0, first+5, 0)
	s.Must(err)
	multiproc.Equal(s, "the word compared", old, first+5)
}

func TestP01IdleEndpointUsesNoCPU(t *testing.T) {
	used := func(s *side) time.Duration {
		var usage syscall.Rusage
		s.Must(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	idle := func(s *side) {
		s.Await("idle")
		s.Linger()
		before, start := used(s), time.Now()
		time.Sleep(s.Time(time.Second))
		if cpu, wall := used(s)-before, time.Since(start); cpu > wall/20 {
			s.Errorf("used %v of CPU in %v of idleness", cpu, wall)
		}
	}
	run(t, func(s *side) {
		s.Listen()
		s.Echo() // so this side has a blocked receive, and the other has none
		idle(s)
	}, func(s *side) {
		s.Ping(s.Dial())
		s.Say("idle")
		idle(s)
	})
}

func TestP01MethodsAreSafeForConcurrentUse(t *testing.T) {
	const workers, slot = 8, 20 * kib
	run(t, func(s *side) {
		mem := make([]byte, (workers+1)*slot)
		p := s.Accept()
		s.Share("key", mem, all)
		s.Go(workers, func(w int) {
			for i := range s.Count(60) {
				m := s.Expect(fabric.Match{Tag: uint64(w)}, pattern(w+i, i*601%slot))
				s.Send(m.From, m.Tag, nil)
				_, _ = p.Stats(), s.E.Stats()
			}
		})
		s.Await("finished")
		multiproc.Equal(s, "the shared counter", word(mem, workers*slot), uint64(workers*s.Count(60)))
	}, func(s *side) {
		p, key := s.Dial(), s.Key("key")
		s.Go(workers, func(w int) {
			for i := range s.Count(60) {
				data := pattern(w+i, i*601%slot)
				got := make([]byte, len(data))
				s.Must(p.Write(s.Ctx, key, int64(w*slot), data))
				s.Must(p.Read(s.Ctx, key, int64(w*slot), got))
				s.Same("what was read back", got, data)
				s.FetchAdd(p, key, workers*slot, 1)
				s.Send(p, uint64(w), data)
				s.Expect(fabric.Match{From: p, Tag: uint64(w)}, nil)
				s.Must(p.Flush(s.Ctx))
				s.Must(s.Register(got, rma.Read).Close())
				_, _, err := s.E.Probe(anything)
				s.Must(errors.Join(err, p.Err(), s.E.NewQueue().Close()))
				_, _, _, _ = p.Path(), s.E.Peers(), s.E.Limits(), s.E.Addr()
			}
		})
		s.Say("finished")
		s.Go(workers, func(w int) { s.Must([]func() error{p.Close, s.Q.Close, s.E.Close}[w%3]()) })
	})
}

func TestP01AdmitRunsOffThePollingPath(t *testing.T) {
	run(t, func(s *side) {
		s.Config.Admit = func(p *fabric.Peer) ([]byte, error) {
			if string(p.Hello()) == "slow" {
				s.Say("admitting")
				s.Await("served meanwhile")
			}
			return nil, nil
		}
		target(kib)(s)
	}, func(s *side) {
		early := s.Dial()
		s.Go(2, func(i int) {
			if i == 0 {
				s.Connect(s.Address(0), []byte("slow"))
				return
			}
			s.Await("admitting")
			useRegion(s, early, s.Key("key"))
			s.Ping(s.Dial())
			s.Say("served meanwhile")
		})
	})
}
