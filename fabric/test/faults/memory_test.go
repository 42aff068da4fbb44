//go:build linux

package faults

import (
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/rma"
)

// usage is what a process holds.
type usage struct{ Memory, Goroutines, Descriptors int }

func measure(s *side) usage {
	runtime.GC()
	runtime.GC() // the second empties every sync.Pool
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	fds, err := os.ReadDir("/proc/self/fd")
	s.Must(err)
	return usage{int(m.HeapAlloc), runtime.NumGoroutine(), len(fds)}
}

// returnsTo waits until the process holds no more than it did, but for slack bytes.
func returnsTo(s *side, before usage, slack int, when string) {
	s.Helper()
	var now usage
	for deadline := time.Now().Add(20 * time.Second); time.Now().Before(deadline); s.Linger() {
		now = measure(s)
		if now.Memory <= before.Memory+slack && now.Goroutines <= before.Goroutines && now.Descriptors <= before.Descriptors {
			s.Logf("%s: %+v, from %+v", when, now, before)
			return
		}
	}
	_ = pprof.Lookup("goroutine").WriteTo(os.Stdout, 1)
	s.Fatalf("%s the process holds %+v, and before %+v", when, now, before)
}

func TestFloodStaysWithinTheBudget(t *testing.T) {
	const budget = 8 * mib
	// Empty messages cost only their bookkeeping, and long ones only their announcement.
	sizes := []int{0, 1, 100, 1025, 9000, 16 * kib, mib}
	run(t, multiproc.Test{Sides: multiproc.Sides{func(s *side) {
		s.Config.Budget = budget
		s.Listen()
		s.Echo()
		s.Await("pinging")
		before := measure(s)
		s.Say("measured")
		s.Eventually("the flood has stalled", func() bool {
			if buffered := s.E.Stats().Buffered; buffered > budget {
				s.Fatalf("%d bytes are buffered, with a budget of %d", buffered, budget)
			}
			return s.Heard("stalled")
		})
		grown, stats := measure(s).Memory-before.Memory, s.E.Stats()
		s.Logf("%d messages wait in %d bytes; the heap grew by %d", stats.Unreceived, stats.Buffered, grown)
		if grown > budget || stats.Unreceived < len(sizes) {
			s.Errorf("the heap grew by %d for %d messages, with a budget of %d", grown, stats.Unreceived, budget)
		}
	}, func(s *side) {
		s.Await("measured")
		s.Open()
		data := make([]byte, slices.Max(sizes))
		s.Go(len(sizes), func(i int) {
			p, q := s.Dial(), s.E.NewQueue()
			batch := slices.Repeat([]fabric.Op{{Kind: fabric.OpSend, Peer: p, Buf: data[:sizes[i]]}}, 256)
			ready := make([]fabric.Completion, len(batch))
			// Send until nothing more leaves, however long the sender waits.
			for sent := uint64(0); ; {
				q.Post(batch...)
				_, err := q.Poll(ready)
				s.Must(err)
				if p.Stats().MessagesSent == sent {
					if s.Linger(); p.Stats().MessagesSent == sent && p.Stats().CreditStalls > 0 {
						return
					}
				}
				sent = p.Stats().MessagesSent
			}
		})
		s.Say("stalled")
	}, func(s *side) {
		p := s.Dial()
		s.Ping(p)
		s.Say("pinging")
		for !s.Heard("stalled") {
			s.Within(time.Second, "a ping in the flood", func() { s.Ping(p) })
		}
		for range s.Count(200) {
			s.Ping(p)
		}
	}}})
}

// visit uses the peers, all at once, in every way that makes either side keep state.
func visit(s *side, key rma.Key, peers ...*fabric.Peer) {
	s.Go(len(peers), func(i int) {
		p, buf := peers[i], make([]byte, key.Len())
		s.Ping(p)
		s.Must(p.Write(s.Ctx, key, 0, buf))
		s.Must(p.Read(s.Ctx, key, 0, buf))
		s.FetchAdd(p, key, 0, 1)
		s.Send(p, 0, make([]byte, kib))
		s.Must(p.Flush(s.Ctx))
	})
}

func TestThousandPeersWorkAndAreSmallWhenIdle(t *testing.T) {
	const peers, each, size = 1000, 64 * kib, 32 * kib
	weigh := func(s *side, before usage) {
		s.Await("visited")
		multiproc.Equal(s, "the number of peers", len(s.E.Peers()), peers)
		returnsTo(s, before, peers*each, "with 1,000 idle peers")
		s.Logf("%+v, dropped %v", s.E.Stats().Traffic, s.E.Stats().Drops)
	}
	runOn(t, multiproc.Test{Long: true, Sides: multiproc.Sides{func(s *side) {
		s.Listen()
		s.Echo()
		s.Share("key", make([]byte, size), multiproc.All)
		s.Await("warm")
		before := measure(s)
		s.Say("measured")
		weigh(s, before)
	}, func(s *side) {
		first, key := s.Dial(), s.Key("key")
		awaitLinks(s, first) // which are not a peer's cost
		visit(s, key, first)
		s.Say("warm")
		before := measure(s)
		s.Await("measured")
		visit(s, key, dialMany(s, peers-1)...)
		s.Say("visited")
		weigh(s, before)
	}}}, secret, udp)
}

func TestPeersThatLeaveLeaveNothingBehind(t *testing.T) {
	// Tables may stay as large as the first crowd made them. The slack is 256 bytes a peer.
	const crowd, slack, size = 250, 64 * kib, 32 * kib
	visitor := func(leave func(s *side)) func(*side) {
		return func(s *side) {
			s.Await(multiproc.Name("turn", s.Index))
			s.Open()
			peers, long := dialMany(s, crowd), make([]byte, size)
			awaitLinks(s, peers[0])
			visit(s, s.Key("key"), peers...)
			for _, p := range peers {
				s.Q.Post(fabric.Op{Kind: fabric.OpSend, Peer: p, Tag: 1, Buf: long}) // never received
			}
			s.Say(multiproc.Name("leaving", s.Index))
			leave(s)
		}
	}
	closes := visitor((*side).Close)
	dies := visitor(func(s *side) { s.Kill(s.Index) })
	fallsSilent := visitor(func(s *side) {
		s.Cut(s.Index)
		s.Kill(s.Index)
	})
	runOn(t, multiproc.Test{Long: true, Cuts: true, Sides: multiproc.Sides{func(s *side) {
		s.Config.PeerTimeout = 5 * time.Second
		// The first endpoint starts what the runtime keeps for good, such as its poller.
		s.Open()
		s.Close()
		s.Linger()
		unopened := measure(s)
		s.Listen()
		s.Echo()
		s.Share("key", make([]byte, size), multiproc.All)
		host := func(visitor int) {
			s.Say(multiproc.Name("turn", visitor))
			s.Await(multiproc.Name("leaving", visitor))
			s.Eventually("the peers have gone", func() bool { return s.E.Stats().Peers == 0 })
			for range crowd {
				s.Expect(fabric.Match{}, make([]byte, kib))
			}
			multiproc.Equal(s, "the number of unreceived messages", s.E.Stats().Unreceived, 0)
		}
		host(1)
		before := measure(s)
		for i, how := range []string{"closed", "died", "fell silent"} {
			host(2 + i)
			returnsTo(s, before, slack, "after the peers "+how)
		}
		s.Close()
		returnsTo(s, unopened, 8*slack, "after Close")
	}, closes, closes, dies, fallsSilent}}, secret, xdp)
}
