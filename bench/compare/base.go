//go:build linux

package main

// With -base, each of xfab's rows also runs on another revision's binaries.

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/xfab-io/xfab/bench"
)

// baseBounds are the rows that must beat the base. The others must match it.
var baseBounds = map[string]bound{"lat/xdp": atMost(0.85), "rate/xdp": atLeast(2)}

func baseName(row string) string { return row + "@base" }

// onBase returns the row as the base revision runs it.
func (r row) onBase() row {
	r.name, r.base = baseName(r.name), true
	return r
}

// markBaseRows marks those of xfab's rows that the binaries in dir list.
func markBaseRows(ctx context.Context, dir string, groups []*group) error {
	list, err := exec.CommandContext(ctx, filepath.Join(dir, "compare"), "-list").Output()
	if err != nil {
		return fmt.Errorf("list the base's rows: %w; make compare BASE=REVISION builds it", err)
	}
	listed := strings.Fields(string(list))
	for _, g := range groups {
		for i, r := range g.rows {
			g.rows[i].hasBase = r.ours && slices.Contains(listed, r.name)
		}
	}
	return nil
}

// baseOutcomes divides each row's headline figure by the base's, in every group and round that ran it.
func baseOutcomes(groups []*group) (outcomes []outcome) {
	var rounds []map[string]bench.Result
	for _, g := range groups {
		rounds = append(rounds, g.rounds...)
	}
	for _, g := range groups {
		for _, r := range g.rows {
			if !r.hasBase || slices.ContainsFunc(outcomes, func(o outcome) bool { return o.Name == r.name }) {
				continue
			}
			m, limit := r.headline, atMost(1)
			if m.higherIsBetter {
				limit = atLeast(1)
			}
			if b, ok := baseBounds[r.name]; ok {
				limit = b
			}
			ours, base := m.of(r.name), m.of(baseName(r.name))
			what := fmt.Sprintf("%s ÷ %s %s", bench.Figure(ours.over(rounds).Median), bench.Figure(base.over(rounds).Median), m.unit)
			outcomes = append(outcomes, target{r.name, what, ours, base, limit}.judge(rounds))
		}
	}
	return outcomes
}
