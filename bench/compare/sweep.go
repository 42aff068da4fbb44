//go:build linux

package main

// The sweep: send latency at every power of two, for xfab and its peers.

import (
	"slices"
	"strings"

	"github.com/xfab-io/xfab/bench"
)

const sweepPrefix = "sweep/"

// A series is one line of the plot.
type series struct {
	name, label string
	row         func(name string, spec bench.Spec) row
}

var (
	sweepGoTCP     = series{"go-tcp", "Go TCP", func(name string, s bench.Spec) row { return goTCP(name, s) }}
	sweepUCX       = series{"ucx-tcp", "UCX tcp", func(name string, s bench.Spec) row { return ucx(name, "tag_lat", s) }}
	sweepLibfabric = series{"libfabric-tcp", "libfabric tcp", func(name string, s bench.Spec) row { return fiPingpong(name, "tcp", "msg", s.Size) }}
	sweepXfab      = []series{
		{"xdp", "xfab, XDP", func(name string, s bench.Spec) row { return xfab(name, "auto", s) }},
		{"tc", "xfab, tc", func(name string, s bench.Spec) row { return xfab(name, "auto", s, asMember, byTC) }},
		{"no-agent", "xfab, no agent", func(name string, s bench.Spec) row { return xfab(name, "auto", s, noAgent) }},
	}
	sweep = slices.Concat(sweepXfab, []series{sweepUCX, sweepLibfabric, sweepGoTCP})

	sweepSizes = func() (sizes []int) {
		for size := 8; size <= huge; size *= 2 {
			sizes = append(sizes, size)
		}
		return sizes
	}()
)

func (s series) rowName(size int) string { return sweepPrefix + s.name + "/" + sizeName(size) }

func sizeName(size int) string { return strings.ReplaceAll(bench.FormatSize(size), " ", "") }

func sweepRows() (rows []row) {
	for _, size := range sweepSizes {
		for _, s := range sweep {
			r := s.row(s.rowName(size), latency(bench.Send, size))
			if r.notInSmoke = true; size <= large {
				r.share = 0.25 // still a hundred round trips
			}
			rows = append(rows, r)
		}
	}
	return rows
}

// sweepTargets holds each size against the peers' best median, and mean against mean for libfabric, which gives no median.
func sweepTargets() (targets []target) {
	for _, size := range sweepSizes {
		peers, libfabric := median.of(sweepGoTCP.rowName(size), sweepUCX.rowName(size)), mean.of(sweepLibfabric.rowName(size))
		for _, s := range sweepXfab {
			name, what := sweepPrefix+s.name, "send latency of "+s.label+", at its worst size, "+bench.FormatSize(size)+", ÷ "
			targets = append(targets,
				target{name, what + "the faster of UCX and Go TCP", median.of(s.rowName(size)), peers, atMost(1.1)},
				target{name, what + "libfabric's", mean.of(s.rowName(size)), libfabric, atMost(1.1)},
			)
		}
	}
	return targets
}

// sweepCells has a line for each size that was measured.
func (r *report) sweepCells() [][]string {
	cells := [][]string{{"send latency, µs"}}
	for _, s := range sweep {
		cells[0] = append(cells[0], s.name)
	}
	for _, size := range sweepSizes {
		line := make([]string, len(cells[0]))
		for i, s := range sweep {
			if results := r.Rows[s.rowName(size)]; results != nil {
				line[0], line[1+i] = bench.FormatSize(size), bench.Figure(median.over(results).Median)
			}
		}
		if line[0] != "" {
			cells = append(cells, line)
		}
	}
	return cells
}
