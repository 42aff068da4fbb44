//go:build linux

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/xfab-io/xfab/bench"
)

// headlineTargets are those that the manual shows. The text of each must stand by itself.
var headlineTargets = []string{
	"send/raw", "ring/xdp", "peers/fastest", "peers/udp", "sweep/no-agent", "sweep/tc", "sweep/xdp",
	"rma/read", "direct/read", "rate/raw",
	"bulk/no-agent", "bulk/tc", "bulk-beside-xdp/all", "bulk-64MiB/no-agent", "bulk-64MiB/same-size", "secret/all",
	"pieces/tcp-32KiB", "pieces/tcp-4KiB", "pieces/shm-32KiB", "pieces/shm-4KiB",
	"rails/equal", "rails/unequal", "long/send", "mixed/overtake", "stream/echo", "stream/bulk",
	"rpc-1/rate", "rpc-1000/rate", "busy-2/auto", "busy-8/auto",
	"shm-lat/libfabric", "shm-rate/ucx", "shm-bulk/send", "provider/msg", "mpi/pingpong", "idle-peers/udp-server",
}

// headlineRows are the rows that it shows, a line for each kind of work.
var headlineRows = []struct {
	work string
	rows []string
}{
	{"64 B send", []string{"lat/xdp", "lat/ring-tc", "lat/udp", "lat/raw-xdp", "lat/ucx-tcp", "lat/libfabric-tcp", "lat/go-tcp"}},
	{"64 B read", []string{"read/xdp", "read/xdp-asleep", "read/ucx-tcp"}},
	{"64 B messages", []string{"rate/xdp", "rate/udp", "rate/ucx-tcp", "rate/go-tcp"}},
	{"1 MiB", []string{"bulk/no-agent-send", "bulk/auto-send", "bulk/xdp-send", "bulk/udp-write", "bulk/iperf3", "bulk/ucx-tcp", "bulk/libfabric-tcp"}},
	{"1 MiB, encrypted", []string{"bulk/secret-send", "bulk/go-tls"}},
	{"64 B send, one host", []string{"lat/shm", "lat/ucx-sm", "lat/libfabric-shm"}},
	{"1 MiB, one host", []string{"bulk/shm-send", "bulk/shm-read", "bulk/ucx-sm"}},
}

// summary returns the headline figures as Markdown, and names whatever else was missed.
func (r *report) summary() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s\n\n| work | medians |\n|---|---|\n", r.Setting)
	for _, line := range headlineRows {
		var figures []string
		var unit string
		for _, row := range rows {
			if results := r.Rows[row.name]; results != nil && slices.Contains(line.rows, row.name) {
				_, implementation, _ := strings.Cut(row.name, "/")
				figures, unit = append(figures, fmt.Sprintf("`%s` %s", implementation, bench.Figure(row.headline.over(results).Median))), row.headline.unit
			}
		}
		fmt.Fprintf(&b, "| %s, %s | %s |\n", line.work, unit, strings.Join(figures, ", "))
	}
	b.WriteString("\n| target | ratio | median (range) | bound |\n|---|---|---|---|\n")
	var others []string
	for _, o := range r.Targets {
		middle, extremes := o.cells()
		if o.Values == nil {
			middle, extremes = "", "none"
		}
		switch {
		case slices.Contains(headlineTargets, o.Name):
			fmt.Fprintf(&b, "| %s | %s | %s (%s) | %s %s |\n", o.Name, o.What, middle, extremes, o.Bound, o.Verdict)
		case o.Verdict == missed:
			others = append(others, fmt.Sprintf("%s %s (%s)", o.Name, middle, strings.ReplaceAll(o.Bound.String(), " ", "")))
		case o.Verdict == unmeasured:
			others = append(others, o.Name+" ("+unmeasured+")")
		}
	}
	fmt.Fprintf(&b, "\n%s.", (&report{Targets: r.Targets}).tally())
	if others != nil {
		fmt.Fprintf(&b, " Besides those above, these fall short: %s.", strings.Join(others, ", "))
	}
	return b.String() + "\n"
}

// The figures of the manual stand between these lines.
const (
	figuresBegin = "<!-- figures: written by make figures -->\n"
	figuresEnd   = "<!-- end of figures -->\n"
)

// publish rewrites the figures of a page, and the plot beside it, from the last full run in dir.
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
	figures := "\n" + r.summary() + "\n"
	if plot := r.plot(); plot != "" {
		figures += "![Send latency against size](plots/" + plotFile + ")\n\n"
		if err := writeFiles(filepath.Join(filepath.Dir(page), "plots"), "", map[string]string{plotFile: plot}); err != nil {
			return err
		}
	}
	return os.WriteFile(page, []byte(before+figuresBegin+figures+figuresEnd+after), 0o666)
}
