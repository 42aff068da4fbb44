//go:build linux

package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/xfab-io/xfab/bench"
)

const (
	reportVersion = 1
	reportFile    = "results.json"
)

// report is the whole of a run, as it is saved.
type report struct {
	Version int       `json:"version"`
	Setting setting   `json:"setting"`
	Targets []outcome `json:"targets"`
	// Base has the ratio of each row to the base revision's.
	Base []outcome `json:"base,omitzero"`
	// Rows holds every measurement of each row, from all groups.
	Rows map[string][]bench.Result `json:"rows"`
	// Failures says why a row has none.
	Failures map[string]string `json:"failures"`
}

type outcome struct {
	Name string `json:"name"`
	What string `json:"what"`
	// Values has one ratio for each round.
	Values []float64 `json:"values"`
	spread
	Bound   bound  `json:"bound,omitzero"`
	Verdict string `json:"verdict,omitzero"`
}

func summarize(groups []*group, failures map[string]error) *report {
	r := &report{Version: reportVersion, Rows: map[string][]bench.Result{}, Failures: map[string]string{}}
	for name, err := range failures {
		r.Failures[name] = strings.Join(strings.Fields(err.Error()), " ")
	}
	for _, g := range groups {
		for _, round := range g.rounds {
			maps.DeleteFunc(round, func(name string, _ bench.Result) bool { return failures[name] != nil })
			for name, result := range round {
				r.Rows[name] = append(r.Rows[name], result)
			}
		}
		for _, t := range g.targets {
			r.add(t.judge(g.rounds))
		}
	}
	r.Base = baseOutcomes(groups)
	return r
}

// add keeps the worst outcome of each name. One that was not measured is the worst.
func (r *report) add(o outcome) {
	i := slices.IndexFunc(r.Targets, func(have outcome) bool { return have.Name == o.Name })
	if i < 0 {
		r.Targets = append(r.Targets, o)
	} else if have := r.Targets[i]; have.Values != nil && (o.Values == nil || o.Bound.worse(o.Median, have.Median)) {
		r.Targets[i] = o
	}
}

func (t target) judge(rounds []map[string]bench.Result) outcome {
	o := outcome{Name: t.name, What: t.what, Bound: t.bound, Verdict: unmeasured}
	for _, round := range rounds {
		figure, measured := t.figure.in(round)
		if per, ok := t.per.in(round); measured && ok && per > 0 {
			o.Values = append(o.Values, figure/per)
		}
	}
	if o.Values != nil {
		o.spread = spreadOf(o.Values)
		o.Verdict = t.bound.judge(o.Median)
		if t.bound == never {
			o.Verdict = never.judge(o.Max)
		}
	}
	return o
}

func (r *report) count(verdict string) (n int) {
	for _, o := range slices.Concat(r.Targets, r.Base) {
		if o.Verdict == verdict {
			n++
		}
	}
	return n
}

func (r *report) tally() string {
	return fmt.Sprintf("Targets: %d met, %d missed, %d not measured", r.count(met), r.count(missed), r.count(unmeasured))
}

func (s spread) cells() (middle, extremes string) {
	return bench.Figure(s.Median), bench.Figure(s.Min) + "–" + bench.Figure(s.Max)
}

// text returns every table, for a terminal.
func (r *report) text() string {
	parts := []string{""}
	for _, cells := range [][][]string{r.sweepCells(), r.rowCells(), outcomeCells("row", "ours ÷ base", r.Base), outcomeCells("target", "what", r.Targets)} {
		if len(cells) > 1 {
			parts = append(parts, table(cells))
		}
	}
	if len(r.Failures) > 0 {
		parts = append(parts, r.failureText())
	}
	return strings.Join(parts, "\n")
}

// failureText names each cause once, with its rows.
func (r *report) failureText() string {
	byCause := map[string][]string{}
	for _, name := range slices.Sorted(maps.Keys(r.Failures)) {
		byCause[r.Failures[name]] = append(byCause[r.Failures[name]], name)
	}
	text := "Not measured:\n"
	for _, cause := range slices.Sorted(maps.Keys(byCause)) {
		names := byCause[cause]
		if len(names) > 4 {
			names = append(names[:3], fmt.Sprint("and ", len(names)-3, " more"))
		}
		text += fmt.Sprintf("- %s: %s\n", strings.Join(names, ", "), cause)
	}
	return text
}

func outcomeCells(name, what string, outcomes []outcome) [][]string {
	cells := [][]string{{name, what, "median", "range", "bound", "verdict"}}
	for _, o := range outcomes {
		middle, extremes := o.cells()
		if o.Values == nil {
			middle, extremes = "", ""
		}
		cells = append(cells, []string{o.Name, o.What, middle, extremes, o.Bound.String(), o.Verdict})
	}
	return cells
}

func (r *report) rowCells() [][]string {
	cells := [][]string{{"row", "median", "range", "mean µs", "p99 µs", "Mop/s", "Gbit/s", "resent"}}
	for _, row := range rows {
		results := r.Rows[row.name]
		if results == nil || strings.HasPrefix(row.name, sweepPrefix) {
			continue
		}
		headline := row.headline
		middle, extremes := headline.over(results).cells()
		line := []string{row.name, middle + " " + headline.unit, extremes}
		for _, m := range []metric{mean, p99, rate, bandwidth} {
			cell := ""
			if v := m.over(results).Median; v > 0 {
				cell = bench.Figure(v)
			}
			line = append(line, cell)
		}
		var resent uint64
		for _, result := range results {
			resent += result.Retransmits
		}
		cells = append(cells, append(line, strings.TrimPrefix(fmt.Sprint(resent), "0")))
	}
	return cells
}

func table(cells [][]string) string {
	var b strings.Builder
	widths := make([]int, len(cells[0]))
	for _, line := range cells {
		for i, cell := range line {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	for _, line := range cells {
		text := ""
		for i, cell := range line {
			text += fmt.Sprintf("%-*s  ", widths[i], cell)
		}
		b.WriteString(strings.TrimRight(text, " ") + "\n")
	}
	return b.String()
}

// save writes the JSON, the table and the plot. A partial run leaves a full one's files alone.
func (r *report) save(dir string) error {
	text, err := json.MarshalIndent(r, "", " ")
	if err != nil {
		return err
	}
	prefix := ""
	if r.Setting.Only != "" {
		prefix = "partial-"
	}
	files := map[string]string{reportFile: string(text) + "\n", "table.txt": r.Setting.String() + "\n" + r.text()}
	if plot := r.plot(); plot != "" {
		files[plotFile] = plot
	}
	return writeFiles(dir, prefix, files)
}

func writeFiles(dir, prefix string, files map[string]string) error {
	err := os.MkdirAll(dir, 0o777)
	for name, content := range files {
		err = cmp.Or(err, os.WriteFile(filepath.Join(dir, prefix+name), []byte(content), 0o666))
	}
	return err
}
