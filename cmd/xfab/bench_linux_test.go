package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// benchResults decodes the output of a successful "xfab bench --json".
func (r result) benchResults(t *testing.T, want int) (results []bench.Result) {
	t.Helper()
	if r.status != exitDone || strings.Count(r.stdout, "\n") != want {
		t.Fatalf("want %d results; got status %d and\n%s%s", want, r.status, r.stdout, r.stderr)
	}
	for line := range strings.Lines(r.stdout) {
		for field := range strings.FieldsSeq("op test size backend path p50_us p99_us p999_us ops_per_s gbit_per_s retransmits packets_xdp packets_kernel verified") {
			if !strings.Contains(line, `"`+field+`":`) {
				t.Fatalf("no %s in %s", field, line)
			}
		}
		var one bench.Result
		labtest.Must(t, json.Unmarshal([]byte(line), &one))
		results = append(results, one)
	}
	return results
}

func writeTemp(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "file")
	labtest.Must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestBenchLocalUsesAFXDPBesideTCP(t *testing.T) {
	r := runXfab(t, labtest.Namespace(t, "home"), asRoot, "bench", "--local", "--json", "--verify", "--backend", "xdp",
		"--test", "lat,rate", "--op", "send,read", "--count", "200", "--spin", "0", "--secret-file", writeTemp(t, "a secret for this test alone\n"))
	for i, one := range r.benchResults(t, 8) {
		want := []string{"xdp", "tcp"}[i%2]
		if one.Backend != want || !strings.HasPrefix(one.Path, want) || !one.Verified || one.Ops != 200 || want == "tcp" && one.PathDetail != "kernel TCP, cubic" {
			t.Errorf("result %d is not of %s: %+v", i, want, one)
		}
	}
}

func TestBenchLocalWithoutRoot(t *testing.T) {
	n := labtest.Namespace(t, "home")
	r := runXfab(t, n, asOutsider, "bench", "--local", "--count", "20", "--test", "lat", "--spin", "0")
	if r.status != exitDone || !strings.Contains(r.stderr, "on one host") || !containsAll(r.stdout, []string{"send 64 B", "atomic 8 B", " shm ", "TCP p50"}) {
		t.Errorf("status %d:\n%s%s", r.status, r.stdout, r.stderr)
	}
	if one := runXfab(t, n, asRoot, "bench", "--local", "--backend", "shm", "--json", "--count", "20", "--test", "lat", "--op", "send").benchResults(t, 2)[0]; one.Path != "shm" {
		t.Errorf("as root, --backend shm gave %+v", one)
	}
	runXfab(t, n, asOutsider, "bench", "--local", "--backend", "xdp").complains(t, exitFailed, "run as root")
}

func TestBenchLocalLeavesNoProcess(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		job := startXfab(t, labtest.Namespace(t, "home"), asRoot, "bench", "--local", "--test", "lat", "--size", "1..1M", "--duration", "50ms", "--spin", "0")
		children := childrenOf(t, job.Pid())
		if len(children) != 4 {
			t.Fatalf("its children are %v; want two agents, a server and a client", children)
		}
		labtest.Must(t, job.Signal(signal))
		if err := job.Wait(); err == nil || signal == syscall.SIGINT && job.LastError() != "xfab: interrupted" {
			t.Errorf("after %v it ended with %v: %s", signal, err, job.LastError())
		}
		// The namespaces have no names, so they end with their last process.
		for deadline := time.Now().Add(hangTimeout); len(children) > 0; time.Sleep(time.Millisecond) {
			if state, _ := processState(children[0]); state == "" || state == "Z" {
				children = children[1:]
			} else if time.Now().After(deadline) {
				t.Fatalf("process %s outlived %v", children[0], signal)
			}
		}
	}
}

// processState reads a file /proc/PID/stat. Both results are empty once the process is gone.
func processState(stat string) (state, parent string) {
	text, _ := os.ReadFile(stat)
	_, _ = fmt.Sscan(string(text[strings.LastIndexByte(string(text), ')')+1:]), &state, &parent)
	return state, parent
}

func childrenOf(t *testing.T, pid int) (children []string) {
	all, err := filepath.Glob("/proc/[0-9]*/stat")
	labtest.Must(t, err)
	for _, stat := range all {
		if _, parent := processState(stat); parent == fmt.Sprint(pid) {
			children = append(children, stat)
		}
	}
	return children
}

func TestBenchBetweenTwoHosts(t *testing.T) {
	hosts := labtest.Pair(t, lab.LinkOptions{}).Hosts
	addr := hosts[0].IPv4.String()
	client := func(args ...string) result {
		return runXfab(t, hosts[1].Namespace, asRoot, append([]string{"bench", "--spin", "0", "--count", "5", "--json"}, args...)...)
	}
	client(addr).complains(t, exitFailed, "nothing listens at "+addr+":7640")
	client(addr, "--device", "absent0").complains(t, exitUsage, "absent0")
	client(addr, "--backend", "carrier-pigeon").complains(t, exitUsage, "carrier-pigeon")
	client(addr, "--option", "colour=red").complains(t, exitUsage, "colour")

	const secret = "a secret for this test alone"
	server := startXfab(t, hosts[0].Namespace, asRoot, "bench", "--spin", "0", "--secret-file", writeTemp(t, secret))
	client(addr).complains(t, exitFailed, "--secret-file")
	fromWindows := writeTemp(t, "\ufeff"+secret+"\r\n")
	for _, addr := range []string{addr, addr + ":7640", hosts[0].IPv6.String(), "[" + hosts[0].IPv6.String() + "]:7640"} {
		client(addr, "--secret-file", fromWindows, "--op", "Write", "--test", "bw", "--size", "1 KiB..4k", "--verify", "--baseline").benchResults(t, 6)
	}
	server.Stop(hangTimeout)
	labtest.Must(t, server.Wait())
}

func TestBenchSurvivesTheOtherSide(t *testing.T) {
	hosts := labtest.Pair(t, lab.LinkOptions{}).Hosts
	addr := hosts[0].IPv4.String()
	server := startXfab(t, hosts[0].Namespace, asRoot, "bench", "--spin", "0", "--peer-timeout", "2s")
	// After its first result a client goes on for seconds.
	startClient := func() *lab.Job {
		return startXfab(t, hosts[1].Namespace, asRoot, "bench", addr, "--spin", "0", "--peer-timeout", "2s", "--json", "--baseline", "--size", "1..1M", "--duration", "100ms")
	}
	ctx, cancel := context.WithTimeout(t.Context(), hangTimeout)
	defer cancel()

	startClient().Kill()
	for !strings.Contains(server.LastError(), "dropped") {
		if time.Sleep(10 * time.Millisecond); ctx.Err() != nil {
			t.Fatalf("the server never dropped the dead client: %s", server.LastError())
		}
	}

	client := startClient()
	labtest.Must(t, server.Signal(syscall.SIGSTOP))
	if _, err := client.Output(ctx); err == nil || ctx.Err() != nil || !strings.Contains(client.LastError(), addr) {
		t.Errorf("the client of a stopped server ended with %v", err)
	}
}
