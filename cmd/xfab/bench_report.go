package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/xfab-io/xfab/bench"
)

// benchReport runs a plan and prints each row as it ends. Results go to
// standard output; progress and remarks to standard error.
type benchReport struct {
	*benchOptions
	out, remarks io.Writer
	// heading is the test whose heading was printed last.
	heading bench.Test
}

func newBenchReport(cmd *cobra.Command, o *benchOptions) *benchReport {
	return &benchReport{benchOptions: o, out: cmd.OutOrStdout(), remarks: cmd.ErrOrStderr()}
}

func (r *benchReport) run(ctx context.Context, measure func(context.Context, bench.Spec) (bench.Result, error)) error {
	plan := r.plan()
	var paths []string
	attached := false
	for i, specs := range plan {
		var row []bench.Result
		for _, spec := range specs {
			r.progress(fmt.Sprintf("[%d/%d] %v", i+1, len(plan), spec))
			result, err := measure(ctx, spec)
			r.progress("")
			if err != nil {
				return err
			}
			if row = append(row, result); r.json {
				if err := json.NewEncoder(r.out).Encode(result); err != nil {
					return err
				}
			}
			if !slices.Contains(paths, result.PathDetail) {
				paths = append(paths, result.PathDetail)
			}
			attached = attached || result.PacketsXDP+result.PacketsRing > 0
		}
		if !r.json {
			if _, err := io.WriteString(r.out, r.format(row)); err != nil {
				return err
			}
		}
	}
	if !r.json {
		r.conclude(paths)
	}
	if attached && r.baseline == baselineOn && !r.local && r.baselineHost == "" {
		fmt.Fprintln(r.remarks, "An XDP program can slow TCP on its interface. For TCP at its best, 'xfab down' both sides and use --baseline=only.")
	}
	return nil
}

func (r *benchReport) progress(text string) {
	if isTerminal(r.remarks) {
		fmt.Fprint(r.remarks, "\r\x1b[K", text)
	}
}

func (r *benchReport) conclude(paths []string) {
	fmt.Fprintln(r.out)
	for _, path := range paths {
		fmt.Fprintln(r.out, "path:", oneLine(path))
	}
	if r.baseline == baselineOn && slices.Contains(r.tests, bench.Rate) {
		fmt.Fprintln(r.out, "TCP moves a whole window of messages in one call, as xfab does.")
	}
	if r.base.Pieces > 0 && r.baseline != baselineOnly {
		fmt.Fprintf(r.out, "pieces: %d in each of xfab's sends, writes and reads, or one a byte if that is fewer\n", r.base.Pieces)
	}
	if r.base.Verify {
		fmt.Fprintln(r.out, "verified: every byte and every atomic's result")
	}
}

var (
	benchTitles = map[bench.Test]string{bench.Latency: "latency, µs", bench.Rate: "rate", bench.Bandwidth: "bandwidth"}
	benchUnits  = map[bench.Test]string{bench.Latency: "p50", bench.Rate: "Mop/s", bench.Bandwidth: "Gbit/s"}
)

// format returns the line for a result and perhaps its baseline, under a heading if it needs one.
func (r *benchReport) format(row []bench.Result) string {
	own := row[0]
	names := []string{"p50", "p99", "p99.9"}
	cells := []string{bench.Figure(own.P50), bench.Figure(own.P99), bench.Figure(own.P999)}
	if own.Test != bench.Latency {
		names = []string{"Mop/s", "Gbit/s", "window"}
		cells = []string{bench.Figure(own.OpsPerS / 1e6), bench.Figure(own.GbitPerS), fmt.Sprint(own.Window)}
	}
	if own.Test == bench.Bandwidth {
		names[0], names[1], cells[0], cells[1] = "Gbit/s", "op/s", cells[1], bench.Figure(own.OpsPerS)
	}
	names, cells = append(names, "resent", "path"), append(cells, fmt.Sprint(own.Retransmits), oneLine(own.Path))
	if len(row) > 1 {
		tcp := row[1]
		figure, gain := tcp.P50, tcp.P50/own.P50
		if own.Test != bench.Latency {
			figure, gain = tcp.OpsPerS/1e6, own.OpsPerS/tcp.OpsPerS
		}
		if own.Test == bench.Bandwidth {
			figure = tcp.GbitPerS
		}
		names, cells = append(names, "TCP "+benchUnits[own.Test], "speedup"), append(cells, bench.Figure(figure), bench.Figure(gain)+"×")
	}

	var b strings.Builder
	if own.Test != r.heading {
		if r.heading != "" {
			b.WriteString("\n")
		}
		r.heading = own.Test
		b.WriteString(bold.paint(r.out, benchLine(fmt.Sprintf("%-15s", benchTitles[own.Test]), names)) + "\n")
	}
	b.WriteString(benchLine(fmt.Sprintf("%-6s %8s", own.Op, bench.FormatSize(own.Size)), cells) + "\n")
	if r.histogram && own.Test == bench.Latency {
		b.WriteString(formatHistogram(own))
	}
	return b.String()
}

// benchLine fits 80 columns.
func benchLine(label string, cells []string) string {
	widths := []int{8, 8, 7, 6, 7, 11, 8}
	for i, cell := range cells {
		label += fmt.Sprintf(" %*s", widths[i], cell)
	}
	return label
}

func formatHistogram(r bench.Result) string {
	const width = 40
	var b strings.Builder
	var most, sum int64
	for _, bucket := range r.Histogram {
		most = max(most, bucket.Count)
	}
	for _, bucket := range r.Histogram {
		if sum += bucket.Count; bucket.Count > 0 {
			bar := strings.Repeat("#", int((bucket.Count*width+most-1)/most))
			fmt.Fprintf(&b, "  up to %7s µs %9d %8.3f%% %s\n", bench.Figure(bucket.UpTo), bucket.Count, 100*float64(sum)/float64(r.Ops), bar)
		}
	}
	return b.String()
}
