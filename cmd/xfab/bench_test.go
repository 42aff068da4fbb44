package main

import (
	"strings"
	"testing"

	"github.com/xfab-io/xfab/bench"
)

func TestBenchNamesEachMistake(t *testing.T) {
	for line, want := range map[string]string{
		"host --op sned":                 `"sned" is not one of send, write, read, atomic, cas`,
		"host --test fast":               "not one of lat, rate, bw",
		"host --size 4x":                 "not a size such as",
		"host --size 1 MiB":              `"MiB" stands alone`,
		"--size 1 MiB":                   `"MiB" stands alone`,
		"--local --duration 2 s":         `"s" stands alone`,
		"host --op send read":            "lists without spaces",
		"host --duration 0":              "more than 0",
		"host --peer-timeout 1us":        `--peer-timeout: "1us" is too short; give at least 10ms`,
		"host --duration 1,5s":           "a fraction with a point",
		"host --size 1,5k":               `--size: "1,5k" is ambiguous`,
		"host --size":                    "--size lacks its LIST",
		"host -size 4":                   "--size takes two dashes",
		"host --window 0":                "from 1 to 4096",
		"host --count 5 --duration 1s":   "not both",
		"host --test bw --histogram":     "add lat to --test",
		"host --option cookie":           "KEY=VALUE",
		"host --option a=1 --option a=2": "already set",
		"host --listen :1":               "--listen is for the server",
		"host --local":                   "leave out",
		"--listen host/name":             "give host, host:port or port",
		"--spin 50":                      "needs a unit",
		"--verify":                       "--verify is for the client",
		"--local --device eth0":          "leave out --device",
	} {
		status, stdout, stderr := runCommand(t, strings.Fields("bench "+line)...)
		if status != exitUsage || stdout != "" || strings.Count(stderr, "\n") != 1 || !strings.Contains(stderr, want) {
			t.Errorf("xfab bench %s: status %d, stdout %q, stderr %q; want status 2 and one line with %q", line, status, stdout, stderr, want)
		}
	}
}

func TestBenchTable(t *testing.T) {
	r := &benchReport{benchOptions: &benchOptions{histogram: true}}
	latency := bench.Result{Op: bench.Send, Test: bench.Latency, Size: 64, P50: 2, P99: 3, P999: 10, Path: "xdp\x1b", Ops: 4,
		Histogram: []bench.Bucket{{UpTo: 2, Count: 3}, {UpTo: 3}, {UpTo: 5, Count: 1}}}
	bulk := bench.Result{Op: bench.Write, Test: bench.Bandwidth, Size: 1 << 20, Window: 8, OpsPerS: 1000, GbitPerS: 8.39, Retransmits: 7, Path: "udp"}
	got := r.format([]bench.Result{latency, {P50: 5}}) + r.format([]bench.Result{bulk, {OpsPerS: 2000, GbitPerS: 16.8}})
	want := `latency, µs          p50      p99   p99.9 resent    path     TCP p50  speedup
send       64 B     2.00     3.00    10.0      0 xdp\x1b        5.00    2.50×
  up to    2.00 µs         3   75.000% ########################################
  up to    5.00 µs         1  100.000% ##############

bandwidth         Gbit/s     op/s  window resent    path  TCP Gbit/s  speedup
write     1 MiB     8.39     1000       8      7     udp        16.8   0.500×
`
	if got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}
