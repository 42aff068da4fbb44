//go:build linux

package main

import (
	"encoding/xml"
	"errors"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestRowsAndTargetsNameEachOther(t *testing.T) {
	unused := map[string]bool{}
	for _, r := range rows {
		if unused[r.name] {
			t.Errorf("two rows are named %s", r.name)
		}
		unused[r.name] = true
	}
	for _, target := range targets {
		for _, name := range target.rowNames() {
			if _, ok := unused[name]; !ok {
				t.Errorf("target %s names %s, which is no row", target.name, name)
			}
			unused[name] = false
		}
	}
	for _, name := range headlineTargets {
		if !slices.ContainsFunc(targets, func(t target) bool { return t.name == name }) {
			t.Errorf("the manual would show %s, which is no target", name)
		}
	}
	for _, line := range headlineRows {
		for _, name := range line.rows {
			if _, ok := unused[name]; !ok {
				t.Errorf("the manual would show %s, which is no row", name)
			}
		}
	}
	for name, is := range unused {
		if is {
			t.Errorf("row %s would never run: no target names it", name)
		}
	}
}

func TestRatiosAreTakenRoundByRound(t *testing.T) {
	var rounds []map[string]bench.Result
	for _, us := range [][3]float64{{1, 4, 2}, {6, 8, 10}, {3, 12, 30}} {
		rounds = append(rounds, map[string]bench.Result{"ours": {P50: us[0]}, "a": {P50: us[1]}, "b": {Mean: us[2]}})
	}
	ratio := target{figure: median.of("ours"), per: median.of("a", "b")}
	for b, want := range map[bound]string{atMost(0.5): met, atMost(0.4): missed, atLeast(0.5): met, atLeast(0.6): missed, reported: ""} {
		ratio.bound = b
		if got := ratio.judge(rounds); got.spread != (spread{0.5, 0.25, 0.75}) || got.Verdict != want {
			t.Errorf("%v: got %+v; want 0.5 and %q", b, got, want)
		}
	}
	if got, _ := twice(median.worstOf("a", "b")).in(rounds[2]); got != 60 {
		t.Errorf("twice the worse of 12 and 30 is %v", got)
	}
}

func TestTargetsOfOneNameShowTheWorst(t *testing.T) {
	round := map[string]bench.Result{"a": {P50: 2}, "b": {P50: 3}, "c": {P50: 1}}
	for _, c := range []struct {
		rows  string
		bound bound
		want  string
	}{{"a b c", atMost(2), "b"}, {"a c b", atLeast(2), "c"}, {"a absent b", atMost(9), "absent"}} {
		g := &group{rounds: []map[string]bench.Result{round}}
		for _, name := range strings.Fields(c.rows) {
			g.targets = append(g.targets, target{"all", name, median.of(name), term{}, c.bound})
		}
		if got := summarize([]*group{g}, nil).Targets; len(got) != 1 || got[0].What != c.want || got[0].Verdict == met {
			t.Errorf("%s %v: got %+v; want %s", c.rows, c.bound, got, c.want)
		}
	}
}

func TestMissingProgramIsNamed(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	_, err := new(testbed).measure(t.Context(), iperf3("bulk/iperf3"))
	groups := selectGroups(regexp.MustCompile("^bulk/udp$"))
	groups[0].rounds = []map[string]bench.Result{{"bulk/udp-write": {Test: bench.Bandwidth, GbitPerS: 1}}}
	r := summarize(groups, map[string]error{"bulk/iperf3": err})
	if !errors.As(err, new(missingError)) || r.count(unmeasured) != 1 || !strings.Contains(r.text(), "bulk/iperf3: iperf3 is missing") {
		t.Errorf("got %v and\n%s", err, r.text())
	}
}

func TestPeersReportsAreRead(t *testing.T) {
	const fromUCX = "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n1000,4.5,5.0,5.0,12.2,12.2,200000,200000\n"
	if r, err := parseUCX(fromUCX, pingPong, 1000); err != nil || r.P50 != 4.5 || r.Mean != 5 || r.OpsPerS != 100_000 {
		t.Errorf("UCX's ping-pong: %+v, %v", r, err)
	}
	if r, err := parseUCX(fromUCX, messages, 1000); err != nil || r.P50 != 0 || r.OpsPerS != 200_000 {
		t.Errorf("UCX's stream: %+v, %v", r, err)
	}
	const heading = "bytes   #sent   #ack     total       time     MB/sec    usec/xfer   Mxfers/sec\n"
	if us, err := column(heading+"64      1k      =1k      125k        0.01s     11.03       5.80       0.17\n", " ", "usec/xfer"); us != 5.8 {
		t.Errorf("fi_pingpong: %v, %v", us, err)
	}
	if us, err := column(heading, " ", "usec/xfer"); err == nil {
		t.Errorf("a table with no figures gave %v", us)
	}
	r, err := parseIperf3(`{"start":{"test_start":{"blksize":1000}},"end":{"sum_sent":{"bytes":9e9},"sum_received":{"bytes":1000000000,"seconds":0.5}}}`)
	if err != nil || r.GbitPerS != 16 {
		t.Errorf("iperf3: %+v, %v", r, err)
	}
}

func TestTicksEncloseTheValues(t *testing.T) {
	if got := logTicks(1.8, 21); !slices.Equal(got, []float64{1, 2, 5, 10, 20, 50}) {
		t.Errorf("got %v", got)
	}
	if got := logTicks(2, 2); !slices.Equal(got, []float64{2, 5}) {
		t.Errorf("got %v", got)
	}
}

func TestFiguresReplaceOnlyThemselves(t *testing.T) {
	groups := selectGroups(regexp.MustCompile(""))
	for _, g := range groups {
		round := map[string]bench.Result{}
		for i, r := range g.rows {
			v := math.Sqrt(float64(i + 1))
			round[r.name] = bench.Result{Test: bench.Latency, P50: v, P99: v, Mean: v, OpsPerS: v, GbitPerS: v}
		}
		g.rounds = append(g.rounds, round)
	}
	r, dir := summarize(groups, nil), t.TempDir()
	page := filepath.Join(dir, "page.md")
	labtest.Must(t, errors.Join(r.save(dir), os.WriteFile(page, []byte("before\n"+figuresBegin+"stale\n"+figuresEnd+"after\n"), 0o600)))
	if err := publish(dir, page); err == nil {
		t.Error("a run of too few rounds was published")
	}

	r.Setting.Rounds = 5
	labtest.Must(t, errors.Join(r.save(dir), publish(dir, page), publish(dir, page)))
	saved, err := os.ReadFile(page)
	labtest.Must(t, err)
	text := string(saved)
	if !strings.HasPrefix(text, "before\n") || !strings.HasSuffix(text, figuresEnd+"after\n") || strings.Contains(text, "stale") || strings.Count(text, "| send/raw |") != 1 {
		t.Errorf("the page is now\n%s", text)
	}
	if words := len(strings.Fields(strings.ReplaceAll(text, "|", ""))); words > 1200 {
		t.Errorf("the figures take %d words, with most targets missed", words)
	}
	svg, err := os.ReadFile(filepath.Join(dir, "plots", plotFile))
	var plot struct {
		Lines []struct{} `xml:"polyline"`
	}
	if err := errors.Join(err, xml.Unmarshal(svg, &plot)); err != nil || len(plot.Lines) != len(sweep) || !strings.Contains(text, "(plots/"+plotFile+")") {
		t.Errorf("the plot has %d lines: %v", len(plot.Lines), err)
	}
}
