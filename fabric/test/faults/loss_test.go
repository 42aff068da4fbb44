//go:build linux

package faults

import (
	"slices"
	"sync/atomic"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

// chaos is a network at its worst.
var chaos = labtest.Faults{Loss: 0.10, Duplicate: 0.03, Reorder: 0.05, Corrupt: 0.02}

// everyOperation moves each size by send, write, write-notify and read, checks
// every byte, and follows it with both atomics.
func everyOperation(sizes []int, check func(s *side, p *fabric.Peer)) multiproc.Sides {
	largest := slices.Max(sizes)
	// Every transfer is a different window on one pattern, so none can pass for another.
	window := func(source []byte, round, step int) []byte { return source[3*round+step:][:sizes[round]] }
	return multiproc.Sides{func(s *side) {
		source, mem := pattern(1, largest+3*len(sizes)), make([]byte, largest)
		p := s.Accept()
		s.Share("memory", mem, multiproc.All)
		s.Share("word", make([]byte, 8), rma.Atomic)
		for round, n := range sizes {
			m, err := s.E.Recv(s.Ctx, multiproc.Any, mem)
			s.Must(err)
			s.Same("the message", mem[:m.Len], window(source, round, 0))
			for step := 1; step <= 2; step++ {
				s.Send(p, 0, nil)
				s.Expect(multiproc.Any, []byte("written"))
				s.Same("the write", mem[:n], window(source, round, step))
			}
		}
		check(s, p)
	}, func(s *side) {
		source, got := pattern(1, largest+3*len(sizes)), make([]byte, largest)
		p, key, word := s.Dial(), s.Key("memory"), s.Key("word")
		for round, n := range sizes {
			s.Send(p, 0, window(source, round, 0))
			s.Expect(multiproc.Any, nil)
			s.Must(p.Write(s.Ctx, key, 0, window(source, round, 1)))
			s.Send(p, 0, []byte("written"))
			s.Expect(multiproc.Any, nil)
			s.Must(p.WriteNotify(s.Ctx, key, 0, window(source, round, 2), 0, []byte("written")))
			s.Must(p.Read(s.Ctx, key, 0, got[:n]))
			s.Same("the read", got[:n], window(source, round, 2))

			multiproc.Equal(s, "the word fetched", s.FetchAdd(p, word, 0, 1), uint64(2*round))
			old, err := p.CompareSwap(s.Ctx, word, 0, uint64(2*round+1), uint64(2*round+2))
			s.Must(err)
			multiproc.Equal(s, "the word compared", old, uint64(2*round+1))
		}
		check(s, p)
	}}
}

func retransmitted(s *side, p *fabric.Peer) {
	stats := p.Stats()
	s.Logf("%v: %+v", p.Path(), stats.Traffic)
	if stats.Retransmits == 0 {
		s.Error("no packet was sent again")
	}
	if s.Backend != "udp" && (stats.SentXDP == 0 || stats.ReceivedXDP == 0) {
		s.Error("AF_XDP was not used")
	}
}

func TestEverySizeOfEveryOperationSurvivesLoss(t *testing.T) {
	sizes := []int{1, 2, 7, 64, 255, kib, 1399, 1500, 4 * kib, 16 * kib, 16*kib + 1, 65_537, 256 * kib, mib - 1}
	if !testing.Short() {
		sizes = append(sizes, 4*mib+1, 64*mib)
	}
	sc := multiproc.Test{Long: true, Prepare: impair(labtest.Faults{Loss: 0.05}), Sides: everyOperation(sizes, retransmitted)}
	runOn(t, sc, withoutTCP(auto), xdp)
}

func TestEveryByteSurvivesChaos(t *testing.T) {
	sizes := []int{mib}
	for n := 1; n < 512*kib; n += n/2 + 1 {
		sizes = append(sizes, n)
	}
	runOn(t, multiproc.Test{Long: true, Prepare: impair(chaos), Sides: everyOperation(sizes, func(s *side, p *fabric.Peer) {
		retransmitted(s, p)
		if drops := s.E.Stats().Drops; drops["bad_checksum"]+drops["bad_tag"] == 0 {
			s.Errorf("no flipped bit was counted: %v", drops)
		}
	})}, withoutTCP(auto), udp, xdp, withoutTCP(secret))
}

// Chunks then come long before the frames that ask for them, or after.
func TestChunksMeetTheirRequestsInChaos(t *testing.T) {
	prepare := func(t testing.TB, nw *lab.Network) { labtest.Impair(t, nw, chaos) }
	sizes := slices.Repeat([]int{20 * kib, 300 * kib, 100}, 15)
	runOn(t, multiproc.Test{Long: true, Prepare: prepare, Sides: everyOperation(sizes, func(s *side, p *fabric.Peer) {
		if retransmitted(s, p); p.Stats().SentTCP == 0 {
			s.Error("TCP was not used")
		}
	})}, auto)
}

func TestFetchAddsAreExactAndUniqueInChaos(t *testing.T) {
	const adders = 2
	adder := func(s *side) {
		p, key := s.Dial(), s.Key("key")
		var found []uint64
		// A lone atomic may travel differently from a batch.
		for range s.Count(500) {
			found = append(found, s.FetchAdd(p, key, 0, 1))
		}
		left := s.Count(100_000/adders) - len(found)
		pipeline(s, 64, func(i int) (fabric.Op, bool) {
			return fabric.Op{Kind: fabric.OpFetchAdd, Peer: p, Key: key, Operand: 1}, i < left
		}, func(c fabric.Completion) {
			s.Must(c.Err)
			found = append(found, c.Value)
		})
		s.Say(multiproc.Name("found", s.Index), found)
	}
	run(t, multiproc.Test{Long: true, Prepare: impair(chaos), Sides: multiproc.Sides{func(s *side) {
		mem := make([]byte, 8)
		s.Listen()
		s.Share("key", mem, rma.Atomic)
		found := append(multiproc.Hear[[]uint64](s, "found 1"), multiproc.Hear[[]uint64](s, "found 2")...)
		multiproc.Equal(s, "the number of results", len(found), s.Count(100_000))
		slices.Sort(found)
		for i, value := range found {
			multiproc.Equal(s, "a value fetched", value, uint64(i))
		}
		s.Linger() // for the last duplicates
		multiproc.Equal(s, "the counter", multiproc.Word(mem, 0), uint64(len(found)))
	}, adder, adder}})
}

func TestEachConnectMakesOnePeerAndEachCloseDeliversInChaos(t *testing.T) {
	const dialers, messages = 20, 5
	run(t, multiproc.Test{Long: true, Prepare: impair(chaos), Sides: multiproc.Sides{func(s *side) {
		var admitted atomic.Int64
		s.Config.Admit = func(*fabric.Peer) ([]byte, error) {
			admitted.Add(1)
			return nil, nil
		}
		connections := dialers * s.Count(20)
		for range connections {
			p := s.Accept()
			for i := range messages {
				s.Expect(fabric.Match{From: p}, pattern(i, i*kib))
			}
			s.Fails(s.Ended(p), fabric.ErrPeerClosed)
		}
		s.Linger()
		multiproc.Equal(s, "the number of peers admitted", int(admitted.Load()), connections)
	}, func(s *side) {
		s.Open()
		s.Go(dialers, func(int) {
			for range s.Count(20) {
				p := s.Dial()
				for i := range messages {
					s.Send(p, 0, pattern(i, i*kib))
				}
				s.Must(p.Close())
			}
		})
	}}})
}
