//go:build linux

package main

import (
	"cmp"
	"encoding/json"
	"errors"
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
			r.Targets = append(r.Targets, t.judge(g.rounds))
		}
	}
	r.Base = baseOutcomes(groups)
	return r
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

// text returns the tables, for a terminal or as Markdown.
func (r *report) text(markdown bool) string {
	parts := []string{""}
	for _, cells := range [][][]string{r.rowCells(), outcomeCells("row", "ours ÷ base", r.Base), outcomeCells("target", "what", r.Targets)} {
		if len(cells) > 1 {
			parts = append(parts, table(cells, markdown))
		}
	}
	if markdown {
		slices.Reverse(parts[1:]) // a reader starts at the top, and a terminal shows the end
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
		if results == nil {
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

func table(cells [][]string, markdown bool) string {
	var b strings.Builder
	if markdown {
		for i, line := range cells {
			fmt.Fprintf(&b, "| %s |\n", strings.Join(line, " | "))
			if i == 0 {
				b.WriteString(strings.Repeat("|---", len(line)) + "|\n")
			}
		}
		return b.String()
	}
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

// save writes the JSON, the table and the plots. A partial run leaves a full one's files alone.
func (r *report) save(dir string) error {
	text, err := json.MarshalIndent(r, "", " ")
	if err != nil {
		return err
	}
	prefix := ""
	if r.Setting.Only != "" {
		prefix = "partial-"
	}
	files := r.plots()
	files[reportFile], files["table.txt"] = string(text)+"\n", r.Setting.String()+"\n"+r.text(false)
	return writeFiles(dir, prefix, files)
}

func writeFiles(dir, prefix string, files map[string]string) error {
	err := os.MkdirAll(dir, 0o777)
	for name, content := range files {
		err = cmp.Or(err, os.WriteFile(filepath.Join(dir, prefix+name), []byte(content), 0o666))
	}
	return err
}

// The figures of the manual stand between these lines.
const (
	figuresBegin = "<!-- figures: written by make figures -->\n"
	figuresEnd   = "<!-- end of figures -->\n"
)

// publish rewrites the figures of a page, and the plots beside it, from the last full run in dir.
func publish(dir, page string) error {
	saved, err := os.ReadFile(filepath.Join(dir, reportFile))
	if err != nil {
		return fmt.Errorf("%w; run make compare first", err)
	}
	var r report
	if err := json.Unmarshal(saved, &r); err != nil || r.Version != reportVersion {
		return fmt.Errorf("%s is not a report of version %d; run make compare again", reportFile, reportVersion)
	}
	const fewestRounds = 5
	if r.Setting.Rounds < fewestRounds || r.Setting.Profiled || r.Setting.Smoke {
		return errors.New("the manual takes a run of at least five rounds of 100ms, without -profile; run make compare again")
	}
	old, err := os.ReadFile(page)
	if err != nil {
		return err
	}
	before, rest, begins := strings.Cut(string(old), figuresBegin)
	_, after, ends := strings.Cut(rest, figuresEnd)
	if !begins || !ends {
		return fmt.Errorf("%s lacks the lines %q and %q", page, figuresBegin, figuresEnd)
	}
	figures := "\n" + r.Setting.String() + "\n" + r.tally() + ".\n" + r.text(true) + "\n"
	plots := r.plots()
	for _, c := range charts {
		if plots[c.file()] != "" {
			figures += fmt.Sprintf("![%s against size](plots/%s)\n\n", c.title, c.file())
		}
	}
	if err := writeFiles(filepath.Join(filepath.Dir(page), "plots"), "", plots); err != nil {
		return err
	}
	return os.WriteFile(page, []byte(before+figuresBegin+figures+figuresEnd+after), 0o666)
}
