package bench

import (
	"math"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
)

// Result is one line of "xfab bench --json". Fields may be added, but never changed.
type Result struct {
	Op       Op     `json:"op"`
	Test     Test   `json:"test"`
	Size     int    `json:"size"`
	Window   int    `json:"window"`
	Parallel int    `json:"parallel"`
	Pieces   int    `json:"pieces,omitzero"`
	Backend  string `json:"backend"`
	// Path names what carried the packets, and PathDetail says it in full.
	Path       string `json:"path"`
	PathDetail string `json:"path_detail"`

	// The latencies are zero in other tests than Latency.
	P50  float64 `json:"p50_us"`
	P99  float64 `json:"p99_us"`
	P999 float64 `json:"p999_us"`
	Mean float64 `json:"mean_us"`
	Max  float64 `json:"max_us"`

	Ops      int64   `json:"ops"`
	Seconds  float64 `json:"seconds"`
	OpsPerS  float64 `json:"ops_per_s"`
	GbitPerS float64 `json:"gbit_per_s"`

	// Retransmits counts both sides'. The packets are those that the client sent and received.
	Retransmits   uint64 `json:"retransmits"`
	PacketsXDP    uint64 `json:"packets_xdp"`
	PacketsRing   uint64 `json:"packets_ring"`
	PacketsKernel uint64 `json:"packets_kernel"`
	// ChunksTCP counts the chunks of bulk that the client sent and received by TCP.
	ChunksTCP uint64 `json:"chunks_tcp"`
	Direct    uint64 `json:"direct"`
	Verified  bool   `json:"verified"`

	// AllocsPerOp counts both processes' heap allocations.
	AllocsPerOp float64 `json:"allocs_per_op"`
	ClientCPU   float64 `json:"client_cpu_percent"`
	ServerCPU   float64 `json:"server_cpu_percent"`

	// Only make compare's rows with many peers set these. The packets are those that arrived at the server.
	PeersLost      int     `json:"peers_lost,omitzero"`
	DroppedPercent float64 `json:"dropped_percent,omitzero"`

	Histogram []Bucket `json:"histogram,omitempty"`
}

// A Bucket counts the latencies above the previous bucket's bound, up to its own.
type Bucket struct {
	UpTo  float64 `json:"le_us"`
	Count int64   `json:"count"`
}

// SetRate fills in the rates from Size, and ops operations in elapsed.
func (r *Result) SetRate(ops int64, elapsed time.Duration) {
	r.Ops, r.Seconds = ops, max(elapsed, 1).Seconds()
	r.OpsPerS = round(float64(ops) / r.Seconds)
	r.GbitPerS = round(float64(ops) / r.Seconds * float64(r.Size) * 8 / 1e9)
}

// Timings collects durations to three digits, without allocating.
type Timings struct{ h *hdrhistogram.Histogram }

const longestTiming = int64(time.Hour)

// NewTimings returns an empty collection.
func NewTimings() Timings { return Timings{hdrhistogram.New(1, longestTiming, 3)} }

// Add records d.
func (t Timings) Add(d time.Duration) {
	_ = t.h.RecordValue(min(int64(d), longestTiming)) // fails only out of range
}

// SetLatency fills in the latencies from timings of the given number of legs
// each: 2 to report half of a round trip.
func (r *Result) SetLatency(t Timings, legs int) {
	us := func(ns int64) float64 { return round(float64(ns) / 1e3 / float64(legs)) }
	r.P50, r.P99, r.P999 = us(t.h.ValueAtPercentile(50)), us(t.h.ValueAtPercentile(99)), us(t.h.ValueAtPercentile(99.9))
	r.Mean, r.Max = us(int64(t.h.Mean())), us(t.h.Max())

	r.Histogram = nil
	step := 0
	for _, bar := range t.h.Distribution() {
		if bar.Count == 0 {
			continue
		}
		for ; bucketBound(step) < us(bar.From); step++ {
			if r.Histogram != nil {
				r.Histogram = append(r.Histogram, Bucket{UpTo: bucketBound(step + 1)})
			}
		}
		if r.Histogram == nil {
			r.Histogram = []Bucket{{UpTo: bucketBound(step)}}
		}
		r.Histogram[len(r.Histogram)-1].Count += bar.Count
	}
}

// bucketBound gives six round bounds to a decade, from 0.1 µs up.
func bucketBound(step int) float64 {
	decade := [...]float64{1, 1.5, 2, 3, 5, 7}
	return round(decade[step%len(decade)] * math.Pow10(step/len(decade)-1))
}

// round keeps five significant digits, which is more than any figure here has.
func round(v float64) float64 {
	if v <= 0 {
		return 0
	}
	shift := 4 - int(math.Floor(math.Log10(v)))
	if shift <= 0 {
		return math.Round(v)
	}
	return math.Round(v*math.Pow10(shift)) / math.Pow10(shift)
}
