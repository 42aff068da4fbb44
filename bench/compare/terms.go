//go:build linux

package main

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/xfab-io/xfab/bench"
)

// A metric is one number of a result.
type metric struct {
	unit           string
	higherIsBetter bool
	get            func(bench.Result) float64
}

var (
	// A program that reports only a mean has it stand for its median.
	median      = metric{"µs", false, func(r bench.Result) float64 { return cmp.Or(r.P50, r.Mean) }}
	mean        = metric{"µs", false, func(r bench.Result) float64 { return r.Mean }}
	p99         = metric{"µs", false, func(r bench.Result) float64 { return r.P99 }}
	rate        = metric{"Mop/s", true, func(r bench.Result) float64 { return r.OpsPerS / 1e6 }}
	bandwidth   = metric{"Gbit/s", true, func(r bench.Result) float64 { return r.GbitPerS }}
	allocations = metric{"", false, func(r bench.Result) float64 { return r.AllocsPerOp }}
	serverCPU   = metric{"% CPU", false, func(r bench.Result) float64 { return r.ServerCPU }}
	busierCPU   = metric{"% CPU", false, func(r bench.Result) float64 { return max(r.ClientCPU, r.ServerCPU) }}
	clientCPU   = metric{"% CPU", false, func(r bench.Result) float64 { return r.ClientCPU }}
	totalCPU    = metric{"% CPU", false, func(r bench.Result) float64 { return r.ClientCPU + r.ServerCPU }}
	seconds     = metric{"s", false, func(r bench.Result) float64 { return r.Seconds }}
	dropped     = metric{"%", false, func(r bench.Result) float64 { return r.DroppedPercent }}
	peersLost   = metric{"", false, func(r bench.Result) float64 { return float64(r.PeersLost) }}
)

// headlineOf returns the metric that a test is run for.
func headlineOf(spec bench.Spec) metric {
	if spec.Parallel > 1 {
		return rate
	}
	return map[bench.Test]metric{bench.Latency: median, bench.Rate: rate, bench.Bandwidth: bandwidth, bench.Idle: busierCPU}[spec.Test]
}

// A term is a metric of the best, or the worst, of some rows in one round.
type term struct {
	metric metric
	rows   []string
	worst  bool
	factor float64
}

func (m metric) of(rows ...string) term { return term{metric: m, rows: rows, factor: 1} }
func (m metric) worstOf(rows ...string) term {
	return term{metric: m, rows: rows, factor: 1, worst: true}
}

func twice(t term) term { return t.times(2) }

func (t term) times(factor float64) term {
	t.factor *= factor
	return t
}

// in returns the term's value in a round, or 1 for the empty term. It is not ok if a row has no result.
func (t term) in(round map[string]bench.Result) (value float64, ok bool) {
	if t.rows == nil {
		return 1, true
	}
	var values []float64
	for _, name := range t.rows {
		result, ok := round[name]
		if !ok {
			return 0, false
		}
		values = append(values, t.factor*t.metric.get(result))
	}
	if t.metric.higherIsBetter != t.worst {
		return slices.Max(values), true
	}
	return slices.Min(values), true
}

// over sums up the term in the rounds that have it.
func (t term) over(rounds []map[string]bench.Result) spread {
	var values []float64
	for _, round := range rounds {
		if v, ok := t.in(round); ok {
			values = append(values, v)
		}
	}
	return spreadOf(values)
}

// A bound is what a target's median must stay within.
type bound struct {
	Relation string  `json:"relation"`
	Limit    float64 `json:"limit"`
}

func atMost(limit float64) bound  { return bound{"≤", limit} }
func below(limit float64) bound   { return bound{"<", limit} }
func atLeast(limit float64) bound { return bound{"≥", limit} }

var (
	reported = bound{}
	// The whole of both processes is counted, so a few allocations a run belong to no operation.
	noAllocation = atMost(0.01)
	// never is the one bound that every round must meet.
	never = atMost(0)
)

const (
	met        = "met"
	missed     = "MISSED"
	unmeasured = "not measured"
)

func (b bound) judge(value float64) string {
	switch {
	case b == reported:
		return ""
	case b == atMost(b.Limit) && value <= b.Limit, b == atLeast(b.Limit) && value >= b.Limit, b == below(b.Limit) && value < b.Limit:
		return met
	}
	return missed
}

// worse reports whether x is further from meeting b than y. Without a bound, higher is worse.
func (b bound) worse(x, y float64) bool {
	if b == atLeast(b.Limit) {
		return x < y
	}
	return x > y
}

func (b bound) String() string {
	if b == reported {
		return ""
	}
	return b.Relation + " " + strconv.FormatFloat(b.Limit, 'f', -1, 64)
}

// spread sums up some values.
type spread struct {
	Median float64 `json:"median"`
	Min    float64 `json:"min"`
	Max    float64 `json:"max"`
}

func spreadOf(values []float64) spread {
	if len(values) == 0 {
		return spread{}
	}
	v := slices.Sorted(slices.Values(values))
	return spread{Median: (v[(len(v)-1)/2] + v[len(v)/2]) / 2, Min: v[0], Max: v[len(v)-1]}
}

func (m metric) over(results []bench.Result) spread {
	var values []float64
	for _, r := range results {
		values = append(values, m.get(r))
	}
	return spreadOf(values)
}
