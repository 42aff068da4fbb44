//go:build linux

package faults

import (
	"os"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

// Each benchmark takes a fixed time, so run them with -benchtime 1x.

const (
	linkRate          = 1e9 // bits a second, headers included
	linkQueue         = 2 * time.Millisecond
	warmUp, measuring = 500 * time.Millisecond, 2 * time.Second
)

// bulkRates has senders write to one host behind the bottleneck, all for the
// same span of time, and returns the bits of payload a second that each placed.
func bulkRates(b *testing.B, setup multiproc.Setup, senders int, loss float64, niceness int) []float64 {
	const size = 256 * kib
	receiver := func(s *side) {
		s.Listen()
		s.Share("key", make([]byte, size), rma.Write)
		s.Eventually("all senders are there", func() bool { return s.E.Stats().Peers == senders })
		s.Say("start", time.Now().Add(warmUp))
	}
	sender := func(s *side) {
		renice(s, niceness)
		p, key, data := s.Dial(), s.Key("key"), pattern(1, size)
		start, placed := multiproc.Hear[time.Time](s, "start"), 0
		pipeline(s, 8, func(int) (fabric.Op, bool) {
			return fabric.Op{Kind: fabric.OpWrite, Peer: p, Key: key, Buf: data}, time.Since(start) < measuring
		}, func(c fabric.Completion) {
			s.Must(c.Err)
			if at := time.Since(start); at >= 0 && at < measuring {
				placed += size
			}
		})
		s.Say(multiproc.Name("rate", s.Index), float64(8*placed)/measuring.Seconds())
	}
	notes := multiproc.Run(b, setup, multiproc.Test{
		Sides: append(multiproc.Sides{receiver}, slices.Repeat(multiproc.Sides{sender}, senders)...),
		Prepare: func(t testing.TB, nw *lab.Network) {
			labtest.Bottleneck(t, nw, nw.Hosts[0], linkRate, linkQueue)
			if loss > 0 {
				impair(labtest.Faults{Loss: loss})(t, nw)
			}
		},
	})
	rates := make([]float64, senders)
	for i := range rates {
		labtest.Must(b, notes.Get(b.Context(), multiproc.Name("rate", i+1), &rates[i]))
	}
	b.ReportMetric(0, "ns/op")
	return rates
}

// renice sets the niceness of this process's threads, which later ones inherit.
func renice(s *side, niceness int) {
	threads, err := os.ReadDir("/proc/self/task")
	s.Must(err)
	for _, thread := range threads {
		id, err := strconv.Atoi(thread.Name())
		s.Must(err)
		s.Must(syscall.Setpriority(syscall.PRIO_PROCESS, id, niceness))
	}
}

func eachLink(b *testing.B, f func(*testing.B, multiproc.Setup)) { eachOf(b, f, auto, xdp) }

func eachOf(b *testing.B, f func(*testing.B, multiproc.Setup), setups ...multiproc.Setup) {
	for _, setup := range setups {
		b.Run(setup.Name, func(b *testing.B) { f(b, setup) })
	}
}

// At 1% loss, bulk should keep 70% of its loss-free rate.
func BenchmarkBulkThroughLoss(b *testing.B) {
	eachOf(b, func(b *testing.B, setup multiproc.Setup) {
		var clean float64
		b.Run("clean", func(b *testing.B) {
			clean = bulkRates(b, setup, 1, 0, 0)[0]
			b.ReportMetric(clean/1e6, "Mbit/s")
		})
		b.Run("lossy", func(b *testing.B) {
			lossy := bulkRates(b, setup, 1, 0.01, 0)[0]
			b.ReportMetric(lossy/1e6, "Mbit/s")
			b.ReportMetric(lossy/clean, "of-clean")
		})
	}, withoutTCP(auto), xdp)
}

// Eight senders should get 85% of the link together, and none under half its share.
// On a machine of few cores they keep the receiver from running, as they could
// not from hosts of their own. So this is also measured with nicer senders.
func BenchmarkEightSenders(b *testing.B) {
	eachLink(b, func(b *testing.B, setup multiproc.Setup) {
		for _, niceness := range []int{0, 10} {
			b.Run("nice-"+strconv.Itoa(niceness), func(b *testing.B) {
				rates, sum := bulkRates(b, setup, 8, 0, niceness), 0.0
				for _, rate := range rates {
					sum += rate
				}
				b.ReportMetric(sum/linkRate, "of-link")
				b.ReportMetric(slices.Min(rates)/(linkRate/8), "least-of-share")
			})
		}
	})
}

// compareCost reports the round trip of a ping without and with a crowd. The
// two alternate, because a machine's speed drifts. gather makes the crowd,
// and returns the peers to ping in turn and what disperses it.
func compareCost(b *testing.B, setup multiproc.Setup, gather func(s *side, few []*fabric.Peer) (peers []*fabric.Peer, disperse func())) {
	const rounds, pings = 7, 4000
	roundTrip := func(s *side, peers []*fabric.Peer) float64 {
		took := make([]float64, pings)
		for i := range took {
			start := time.Now()
			s.Ping(peers[i%len(peers)])
			took[i] = float64(time.Since(start)) / 1e3
		}
		return median(took)
	}
	notes := multiproc.Run(b, setup, multiproc.Test{Sides: multiproc.Sides{func(s *side) {
		s.Listen()
		s.Echo()
	}, func(s *side) {
		s.Open()
		few := dialMany(s, 10)
		awaitTags(s, 0, 10)
		var alone, crowded, ratios []float64
		for i := range rounds {
			alone = append(alone, roundTrip(s, few))
			peers, disperse := gather(s, few)
			crowded = append(crowded, roundTrip(s, peers))
			ratios = append(ratios, crowded[i]/alone[i])
			disperse()
		}
		s.Say("metrics", map[string]float64{"few-µs": median(alone), "many-µs": median(crowded), "many/few": median(ratios)})
	}}})
	var metrics map[string]float64
	labtest.Must(b, notes.Get(b.Context(), "metrics", &metrics))
	for unit, value := range metrics {
		b.ReportMetric(value, unit)
	}
	b.ReportMetric(0, "ns/op")
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// awaitTags posts receives of distinct tags that no message has.
func awaitTags(s *side, from, to int) *fabric.Queue {
	q := s.E.NewQueue()
	for tag := from; tag < to; tag++ {
		q.Post(fabric.Op{Kind: fabric.OpRecv, Match: fabric.Match{Tag: uint64(tag)}})
	}
	return q
}

// An operation should cost the same with 10 peers or 1,000. Using all of them
// in turn adds what the processor's caches cannot hold.
func BenchmarkThousandPeers(b *testing.B) {
	for _, use := range []string{"ten-in-use", "all-in-use"} {
		b.Run(use, func(b *testing.B) {
			compareCost(b, auto, func(s *side, few []*fabric.Peer) ([]*fabric.Peer, func()) {
				more := dialMany(s, 1000-len(few))
				if use == "all-in-use" {
					few = slices.Concat(few, more)
				}
				return few, func() { s.Go(len(more), func(i int) { s.Must(more[i].Close()) }) }
			})
		})
	}
}

// An operation should cost the same with 10 posted receives or 10,000.
func BenchmarkTenThousandReceives(b *testing.B) {
	compareCost(b, auto, func(s *side, few []*fabric.Peer) ([]*fabric.Peer, func()) {
		q := awaitTags(s, 10, 10_000)
		return few, func() { s.Must(q.Close()) }
	})
}
