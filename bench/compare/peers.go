//go:build linux

package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/internal/lab"
)

// ownSysfs runs a command with a /sys that shows its namespace's interfaces, which UCX needs.
// It hides the kernel's symbols, which libfabric takes 0.15 s to search for GPU drivers at every start.
var ownSysfs = []string{"unshare", "--mount", "sh", "-c", `mount --bind /dev/null /proc/kallsyms; mount -t sysfs sysfs /sys && exec "$@"`, "sh"}

// runPrograms starts a server, waits until it listens at the trial's TCP port,
// and returns the output of the client.
func (m *trial) runPrograms(env, server, client []string) (string, error) {
	srv, err := m.start(m.server, env, slices.Concat(ownSysfs, server)...)
	if err != nil {
		return "", err
	}
	err = await(m.ctx, server[0]+" to listen", func() (bool, error) {
		select {
		case <-srv.Done():
			out, err := srv.Output(m.ctx)
			return false, fmt.Errorf("the server ended early: %s %w", lastLine(out), err)
		default:
			return listens(srv.Pid(), m.port), nil
		}
	})
	if err != nil {
		return "", err
	}
	cli, err := m.start(m.client, env, slices.Concat(ownSysfs, client)...)
	if err != nil {
		return "", err
	}
	out, err := cli.Output(m.ctx)
	if err != nil {
		return "", fmt.Errorf("%s: %w %s", client[0], err, lastLine(out))
	}
	if m.row.topology == oneHost {
		_, _ = srv.Output(m.ctx) // Killed, it would leave its files in /dev/shm.
	}
	return out, nil
}

// listens reports whether a TCP port is open in the namespace of a process.
func listens(pid, port int) bool {
	const listenState = "0A"
	for _, table := range []string{"tcp", "tcp6"} {
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", pid, table)) // it is gone if the process is
		for line := range strings.Lines(string(text)) {
			if f := strings.Fields(line); len(f) > 3 && f[3] == listenState && strings.HasSuffix(f[1], fmt.Sprintf(":%04X", port)) {
				return true
			}
		}
	}
	return false
}

func lastLine(text string) string {
	text = strings.TrimSpace(text)
	return text[strings.LastIndexByte(text, '\n')+1:]
}

// iterations is how many exchanges of size bytes take about the trial's time,
// for programs that run by count.
func (m *trial) iterations(legs, size int) int {
	perLeg, bytesPerNanosecond := 6*time.Microsecond, 4
	if m.row.topology == oneHost {
		perLeg, bytesPerNanosecond = time.Duration(legs)*100*time.Nanosecond, 16
	}
	return max(int(m.duration/(time.Duration(legs)*(perLeg+time.Duration(size/bytesPerNanosecond)))), 12)
}

// column finds a number in the last line of a table, by its heading.
func column(table, separator, heading string) (float64, error) {
	cells := func(line string) []string { return strings.Fields(strings.ReplaceAll(line, separator, " ")) }
	values := cells(lastLine(table))
	for line := range strings.Lines(table) {
		if i := slices.Index(cells(line), heading); i >= 0 && len(values) == len(cells(line)) {
			if v, err := strconv.ParseFloat(values[i], 64); err == nil && v > 0 {
				return v, nil
			}
		}
	}
	return 0, fmt.Errorf("no %s in %q", heading, table)
}

func microseconds(us float64) time.Duration { return time.Duration(us * float64(time.Microsecond)) }

// fiPingpong runs libfabric's ping-pong, which reports the mean of half a round trip.
func fiPingpong(name, provider, endpoint string, size int) row {
	r := row{name: name, headline: median, needs: map[string]string{"fi_pingpong": "libfabric-bin"}}
	r.run = func(m *trial) (bench.Result, error) {
		// It has no warm-up, and so runs longer: it times a connection's first 40 ms too.
		n, port := 4*m.iterations(2, size), strconv.Itoa(m.port)
		args := []string{"fi_pingpong", "-p", provider, "-e", endpoint, "-S", strconv.Itoa(size), "-I", strconv.Itoa(n)}
		out, err := m.runPrograms(m.providerPath(), slices.Concat(args, []string{"-B", port}), slices.Concat(args, []string{"-P", port, m.server.IPv4.String()}))
		if err != nil {
			return bench.Result{}, err
		}
		result := bench.Result{Op: bench.Send, Test: bench.Latency, Size: size, Backend: "libfabric", Path: provider}
		result.Mean, err = column(out, " ", "usec/xfer")
		result.SetRate(int64(n), microseconds(2*result.Mean*float64(n)))
		return result, err
	}
	return r
}

// fiBandwidth is that ping-pong's bytes, both ways, over its time. libfabric's tools have no stream.
func fiBandwidth(name string, size int) row {
	r := fiPingpong(name, "tcp", "msg", size)
	pingPong := r.run
	r.headline, r.run = bandwidth, func(m *trial) (bench.Result, error) {
		result, err := pingPong(m)
		result.SetRate(2*result.Ops, microseconds(result.Seconds*1e6))
		return result, err
	}
	return r
}

// xfabCommand runs a ping-pong of "xfab bench" itself, for a back end that needs
// cgo, which this program is built without. The back end must listen on TCP.
func xfabCommand(name, backend string, size int) row {
	r := row{name: name, headline: median, binary: "xfab", ours: true}
	r.run = func(m *trial) (result bench.Result, err error) {
		addr := net.JoinHostPort(m.server.IPv4.String(), strconv.Itoa(m.port))
		args := []string{m.built("xfab"), "bench", "--backend", backend, "--json"}
		out, err := m.runPrograms(nil, slices.Concat(args, []string{"--listen", addr}), slices.Concat(args,
			[]string{addr, "--op", "send", "--test", "lat", "--size", strconv.Itoa(size), "--duration", m.duration.String()}))
		if err == nil {
			err = json.Unmarshal([]byte(lastLine(out)), &result)
		}
		return result, err
	}
	return r
}

// ucx runs one of ucx_perftest's tests, over TCP or on one host in shared memory, with the window that xfab has for spec.
func ucx(name, test string, spec bench.Spec) row {
	spec = bench.Plan(spec, []bench.Test{spec.Test}, []bench.Op{spec.Op}, []int{spec.Size})[0]
	r := row{name: name, headline: headlineOf(spec), needs: map[string]string{"ucx_perftest": "ucx-utils"}}
	r.run = func(m *trial) (bench.Result, error) {
		legs := 1
		if spec.Test == bench.Latency {
			legs = 2
		}
		n := m.iterations(legs, spec.Size)
		server := []string{"ucx_perftest", "-p", strconv.Itoa(m.port)}
		client := strings.Fields(fmt.Sprintf("%s -t %s -s %d -O %d -n %d -w %d -f -v", m.server.IPv4, test, spec.Size, spec.Window, n, max(n/8, 2)))
		env, path := []string{"UCX_TLS=tcp", "UCX_NET_DEVICES=" + lab.Interface}, "tcp"
		if m.row.topology == oneHost {
			env, path = []string{"UCX_TLS=sm,self"}, "sm"
		}
		// Its hooks on mmap serve only RDMA's registration cache, and take 0.4 s to install.
		out, err := m.runPrograms(append(env, "UCX_MEM_EVENTS=no"), server, slices.Concat(server, client))
		if err != nil {
			return bench.Result{}, err
		}
		result, err := parseUCX(out, spec, n)
		result.Path = path
		return result, err
	}
	return r
}

func parseUCX(out string, spec bench.Spec, n int) (bench.Result, error) {
	result := bench.Result{Op: spec.Op, Test: spec.Test, Size: spec.Size, Window: spec.Window, Backend: "ucx"}
	each, err := column(out, ",", "overall_lat")
	if err == nil && spec.Test == bench.Latency {
		result.Mean = each
		result.P50, err = column(out, ",", "50.0_percentile_lat")
		if spec.Op == bench.Send {
			each *= 2 // it too reports half a round trip
		}
	}
	result.SetRate(int64(n), microseconds(each*float64(n)))
	return result, err
}

// iperf3 runs one TCP stream of 1 MiB writes, its longest. It runs for whole seconds or by bytes, so it is given bytes.
func iperf3(name string) row {
	r := row{name: name, headline: bandwidth, needs: map[string]string{"iperf3": "iperf3"}}
	r.run = func(m *trial) (bench.Result, error) {
		const bytesPerNanosecond = 8
		port := strconv.Itoa(m.port)
		out, err := m.runPrograms(nil, []string{"iperf3", "--server", "--one-off", "--port", port}, []string{
			"iperf3", "--client", m.server.IPv4.String(), "--port", port, "--json", "--congestion", "cubic",
			"--length", strconv.Itoa(large), "--bytes", fmt.Sprint(m.duration.Nanoseconds() * bytesPerNanosecond),
		})
		if err != nil {
			return bench.Result{}, err
		}
		return parseIperf3(out)
	}
	return r
}

func parseIperf3(out string) (bench.Result, error) {
	var report struct {
		Error string
		Start struct {
			Test struct{ Blksize int } `json:"test_start"`
		}
		End struct {
			Received struct {
				Bytes   int64
				Seconds float64
			} `json:"sum_received"`
		}
	}
	if err := json.Unmarshal([]byte(out), &report); err != nil {
		return bench.Result{}, fmt.Errorf("iperf3's report: %w", err)
	}
	size, got := report.Start.Test.Blksize, report.End.Received
	if report.Error != "" || size == 0 {
		return bench.Result{}, fmt.Errorf("iperf3 has no result: %s", report.Error)
	}
	result := bench.Result{Op: bench.Send, Test: bench.Bandwidth, Size: size, Backend: "iperf3", Path: "tcp"}
	result.SetRate(got.Bytes/int64(size), microseconds(got.Seconds*1e6))
	return result, nil
}
