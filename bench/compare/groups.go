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

// A group is a few rows that run back to back in every round. A machine's speed
// drifts within seconds, so only figures from one group and round are divided.
type group struct {
	name    string
	rows    []row
	targets []target
	// brief groups are the points of a chart, and take a quarter of the time.
	brief  bool
	rounds []map[string]bench.Result
}

func (t target) rowNames() []string { return slices.Concat(t.figure.rows, t.per.rows) }

func (g *group) add(r row) {
	if !slices.ContainsFunc(g.rows, func(have row) bool { return have.name == r.name }) {
		g.rows = append(g.rows, r)
	}
}

// selectGroups returns the groups of the targets and charts that match.
func selectGroups(only *regexp.Regexp) (groups []*group) {
	for _, t := range targets {
		if !only.MatchString(t.name) {
			continue
		}
		name, _, _ := strings.Cut(t.name, "/")
		i := slices.IndexFunc(groups, func(g *group) bool { return g.name == name })
		if i < 0 {
			i, groups = len(groups), append(groups, &group{name: name})
		}
		groups[i].targets = append(groups[i].targets, t)
		for _, r := range rows {
			if slices.Contains(t.rowNames(), r.name) {
				groups[i].add(r)
			}
		}
	}
	for _, c := range charts {
		if name := "plot-" + c.name; only.MatchString(name) {
			groups = append(groups, c.group(name))
		}
	}
	return groups
}

// selectRows returns one group of the rows that match, or none.
func selectRows(only *regexp.Regexp) (groups []*group) {
	g := &group{name: "rows"}
	for _, r := range rows {
		if only.MatchString(r.name) {
			g.add(r)
			groups = []*group{g}
		}
	}
	return groups
}

func (c chart) group(name string) *group {
	g := &group{name: name, brief: true}
	for _, size := range chartSizes {
		for _, s := range c.series {
			g.add(s.row(c.rowName(s, size), size))
		}
	}
	return g
}

func listGroups(w io.Writer, groups []*group) {
	for _, g := range groups {
		for _, t := range g.targets {
			fmt.Fprintf(w, "%-30s %-7s %s: %s\n", t.name, t.bound, t.what, strings.Join(t.rowNames(), " "))
		}
		if g.targets == nil {
			fmt.Fprintf(w, "%-30s %d rows\n", g.name, len(g.rows))
		}
	}
}

// order returns the rows as they run in a round, each next to its run on the base.
func (g *group) order(round int) (order []row) {
	// Attaching takes time, so rows that need it stand together, and every other pair is swapped.
	rank := func(r row) int {
		if !r.attach {
			return 0
		}
		return 1 + r.mtu
	}
	for i, r := range slices.SortedStableFunc(slices.Values(g.rows), func(a, b row) int { return rank(a) - rank(b) }) {
		switch {
		case !r.hasBase:
			order = append(order, r)
		case i%2 == 0:
			order = append(order, r, r.onBase())
		default:
			order = append(order, r.onBase(), r)
		}
	}
	if round%2 == 1 {
		slices.Reverse(order) // so that a steady drift favours nobody
	}
	return order
}

// runGroups fills in the groups' rounds, and returns why rows could not be
// measured. A row that fails is not tried again, and none of its figures count.
func runGroups(ctx context.Context, b *testbed, groups []*group) (failures map[string]error) {
	failures = map[string]error{}
	start := time.Now()
	for round := range b.rounds {
		b.loads = append(b.loads, otherLoad())
		fmt.Fprintf(os.Stderr, "round %d of %d:", round+1, b.rounds)
		for _, g := range groups {
			if limit, ok := roundLimits[g.name]; ok && round >= limit {
				continue
			}
			fmt.Fprint(os.Stderr, " ", g.name)
			duration := b.duration
			if g.brief {
				duration /= 4
			}
			results := map[string]bench.Result{}
			for _, r := range g.order(round) {
				if ctx.Err() != nil || failures[r.name] != nil {
					continue
				}
				if result, err := b.measure(ctx, r, duration); err != nil {
					failures[r.name] = err
				} else {
					results[r.name] = result
				}
			}
			g.rounds = append(g.rounds, results)
		}
		fmt.Fprintf(os.Stderr, " (%.0f s)\n", time.Since(start).Seconds())
		if ctx.Err() != nil {
			break
		}
	}
	return failures
}
