package bench

import (
	"bytes"
	"math"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestLatenciesOfAKnownDistribution(t *testing.T) {
	timings := NewTimings()
	for d, n := range map[time.Duration]int{3600: 980, 12 * time.Microsecond: 15, 50 * time.Microsecond: 5} {
		for range n {
			timings.Add(d)
		}
	}
	var r Result
	r.SetLatency(timings, 2)
	for i, pair := range [][2]float64{{r.P50, 1.8}, {r.P99, 6}, {r.P999, 25}, {r.Max, 25}, {r.Mean, 1.979}} {
		if math.Abs(pair[0]/pair[1]-1) > 0.002 {
			t.Errorf("figure %d is %v; want %v", i, pair[0], pair[1])
		}
	}
	want := []Bucket{{2, 980}, {3, 0}, {5, 0}, {7, 15}, {10, 0}, {15, 0}, {20, 0}, {30, 5}}
	if !slices.Equal(r.Histogram, want) {
		t.Errorf("the histogram is %v; want %v", r.Histogram, want)
	}
}

func TestRates(t *testing.T) {
	r := Result{Size: 1000}
	if r.SetRate(250_000, time.Second/2); r.OpsPerS != 500_000 || r.GbitPerS != 4 {
		t.Errorf("got %v op/s and %v Gbit/s; want 500000 and 4", r.OpsPerS, r.GbitPerS)
	}
}

func TestPatternDependsOnlyOnPositionAndShowsAnyFlip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := &pattern{seed: rapid.Uint64().Draw(t, "seed")}
		pos, size := rapid.Uint64Range(0, 1<<40).Draw(t, "pos"), rapid.IntRange(1, 10_000).Draw(t, "size")
		cut := rapid.IntRange(0, size-1).Draw(t, "cut")
		whole, parts := make([]byte, size), make([]byte, size)
		p.fill(whole, pos)
		p.fill(parts[:cut], pos)
		p.fill(parts[cut:], pos+uint64(cut))
		if !bytes.Equal(whole, parts) || p.check(whole, pos) != nil {
			t.Fatal("the pattern depends on how it is cut")
		}
		if size >= 16 && p.check(whole, pos+uint64(size)) == nil {
			t.Fatal("one operation's bytes pass for the next one's")
		}
		if whole[cut] ^= 1 << rapid.IntRange(0, 7).Draw(t, "bit"); p.check(whole, pos) == nil {
			t.Fatal("a flipped bit went unseen")
		}
	})
}

func TestPlan(t *testing.T) {
	var got []string
	for _, s := range Plan(Spec{}, Tests, []Op{Write, Atomic}, nil) {
		got = append(got, s.String())
	}
	want := []string{"write lat 64 B", "atomic lat 8 B", "write rate 64 B", "atomic rate 8 B", "write bw 1 MiB"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q; want %q", got, want)
	}
	if plan := Plan(Spec{}, []Test{Bandwidth}, []Op{Atomic}, []int{1, 64}); len(plan) != 1 || plan[0].Size != wordSize {
		t.Errorf("atomics alone under bw gave %v", plan)
	}
}

func TestVerifiedReadsThatWouldExhaustTheClientAreRefused(t *testing.T) {
	spec := Spec{Op: Read, Test: Bandwidth, Size: MaxSize, Verify: true}.withDefaults()
	if err := spec.check(); err != nil {
		t.Fatalf("the largest size with its default window: %v", err)
	}
	if spec.Window = MaxWindow; spec.check() == nil {
		t.Fatal("4 TiB of buffers were accepted")
	}
}
