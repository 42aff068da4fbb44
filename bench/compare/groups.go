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
	rounds  []map[string]bench.Result
}

func (t target) rowNames() []string { return slices.Concat(t.figure.rows, t.per.rows) }

func (g *group) add(r row) {
	if !slices.ContainsFunc(g.rows, func(have row) bool { return have.name == r.name }) {
		g.rows = append(g.rows, r)
	}
}

// selectGroups returns the groups of the targets that match.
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

func listGroups(w io.Writer, groups []*group) {
	for _, g := range groups {
		for _, t := range g.targets {
			fmt.Fprintf(w, "%-30s %-7s %s: %s\n", t.name, t.bound, t.what, strings.Join(t.rowNames(), " "))
		}
	}
}

// order returns the rows as they run in a round, each next to its run on the base. Every other such pair is swapped.
func (g *group) order(round int) (order []row) {
	for i, r := range g.rows {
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
			results := map[string]bench.Result{}
			for _, r := range g.order(round) {
				if ctx.Err() != nil || failures[r.name] != nil || r.notInSmoke && b.smoke() {
					continue
				}
				if result, err := b.measure(ctx, r); err != nil {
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
