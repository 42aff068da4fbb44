//go:build linux

package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/xfab-io/xfab/bench"
)

// A heat is a few rows that run back to back in every round. A machine's speed
// drifts within seconds, so only figures from one heat and round are divided.
type heat struct {
	name    string
	rows    []row
	targets []target
	// brief heats are the points of a chart, and take a quarter of the time.
	brief  bool
	rounds []map[string]bench.Result
}

func (t target) rowNames() []string { return slices.Concat(t.figure.rows, t.per.rows) }

func (h *heat) add(r row) {
	if !slices.ContainsFunc(h.rows, func(have row) bool { return have.name == r.name }) {
		h.rows = append(h.rows, r)
	}
}

// selectHeats returns the heats of the targets and charts that match.
func selectHeats(only *regexp.Regexp) (heats []*heat) {
	for _, t := range targets {
		if !only.MatchString(t.name) {
			continue
		}
		name, _, _ := strings.Cut(t.name, "/")
		i := slices.IndexFunc(heats, func(h *heat) bool { return h.name == name })
		if i < 0 {
			i, heats = len(heats), append(heats, &heat{name: name})
		}
		heats[i].targets = append(heats[i].targets, t)
		for _, r := range rows {
			if slices.Contains(t.rowNames(), r.name) {
				heats[i].add(r)
			}
		}
	}
	for _, c := range charts {
		if name := "plot-" + c.name; only.MatchString(name) {
			heats = append(heats, c.heat(name))
		}
	}
	return heats
}

// selectRows returns one heat of the rows that match, or none.
func selectRows(only *regexp.Regexp) (heats []*heat) {
	h := &heat{name: "rows"}
	for _, r := range rows {
		if only.MatchString(r.name) {
			h.add(r)
			heats = []*heat{h}
		}
	}
	return heats
}

func (c chart) heat(name string) *heat {
	h := &heat{name: name, brief: true}
	for _, size := range chartSizes {
		for _, s := range c.series {
			h.add(s.row(c.rowName(s, size), size))
		}
	}
	return h
}

func listHeats(w io.Writer, heats []*heat) {
	for _, h := range heats {
		for _, t := range h.targets {
			fmt.Fprintf(w, "%-18s %-7s %s: %s\n", t.name, t.bound, t.what, strings.Join(t.rowNames(), " "))
		}
		if h.targets == nil {
			fmt.Fprintf(w, "%-18s %d rows\n", h.name, len(h.rows))
		}
	}
}

// runHeats fills in the heats' rounds, and returns why rows could not be
// measured. A row that fails is not tried again, and none of its figures count.
func runHeats(ctx context.Context, a *arena, heats []*heat) (failures map[string]error) {
	failures = map[string]error{}
	start := time.Now()
	for round := range a.rounds {
		a.loads = append(a.loads, otherLoad())
		fmt.Fprintf(os.Stderr, "round %d of %d:", round+1, a.rounds)
		for _, h := range heats {
			fmt.Fprint(os.Stderr, " ", h.name)
			order, duration := slices.Clone(h.rows), a.duration
			// Attaching takes time, so rows that need it stand together.
			slices.SortStableFunc(order, func(a, b row) int { return a.setup().order() - b.setup().order() })
			if round%2 == 1 {
				slices.Reverse(order) // so that a steady drift favours nobody
			}
			if h.brief {
				duration /= 4
			}
			results := map[string]bench.Result{}
			for _, r := range order {
				if ctx.Err() != nil || failures[r.name] != nil {
					continue
				}
				if result, err := a.measure(ctx, r, duration); err != nil {
					failures[r.name] = err
				} else {
					results[r.name] = result
				}
			}
			h.rounds = append(h.rounds, results)
		}
		fmt.Fprintf(os.Stderr, " (%.0f s)\n", time.Since(start).Seconds())
		if ctx.Err() != nil {
			break
		}
	}
	return failures
}
