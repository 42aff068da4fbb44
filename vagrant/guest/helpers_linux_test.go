package guest

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// A machine is the start of a command line that runs a shell command there.
type machine []string

var (
	near = machine{"sh", "-c"}
	far  = machine{"rsh", "10.77.0.2"}
	both = []machine{near, far}
)

// farAddress is the second guest's address on each network.
var farAddress = map[string]string{
	"roce": "10.77.1.2", "virtio": "10.77.2.2", "queues": "10.77.3.2",
	"refusing": "10.77.4.2", "e1000": "10.77.5.2", "zerocopy": "10.77.6.2",
}

// nobody starts a command that has no privilege, and Debian's default limit on locked memory.
const nobody = "prlimit --memlock=8388608 setpriv --reuid=65534 --regid=65534 --clear-groups "

// needNetwork skips outside a guest, where these tests would change real interfaces.
func needNetwork(t *testing.T, name string) {
	if os.Getenv("XFAB_GUEST") == "" {
		t.Skip("needs the test guests; run make test-vm")
	}
	if _, err := os.Stat("/sys/class/net/" + name); err != nil {
		t.Fatalf("the guests have no network %q; name it in run's -n", name)
	}
}

func (m machine) command(line string) *exec.Cmd { return exec.Command(m[0], m[1], line) }

func (m machine) run(t *testing.T, format string, args ...any) string {
	t.Helper()
	line := fmt.Sprintf(format, args...)
	cmd := m.command("set -e; " + line)
	cmd.Stderr = t.Output()
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", line, err, out)
	}
	return string(out)
}

// runBoth runs a command, which has no single quote, on both guests at once.
func runBoth(t *testing.T, line string) {
	t.Helper()
	near.run(t, "%s '%s' & %[2]s; wait $!", strings.Join(far, " "), line)
}

// refuses runs a command that must end with status 1 and one line that has all the words.
func (m machine) refuses(t *testing.T, line string, words ...string) {
	t.Helper()
	cmd := m.command(line)
	out, _ := cmd.CombinedOutput() // the status is checked below
	t.Logf("%s", out)
	if cmd.ProcessState.ExitCode() != 1 || strings.Count(string(out), "\n") != 1 {
		t.Errorf("%s: %v; want status 1 and one line", line, cmd.ProcessState)
	}
	wantWords(t, string(out), words...)
}

func wantWords(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("%q lacks %q", text, word)
		}
	}
}

// undo runs a command when the test ends.
func (m machine) undo(t *testing.T, format string, args ...any) {
	t.Cleanup(func() { m.run(t, format, args...) })
}

// start runs a server until the test ends, and returns its first line once it has printed that.
func (m machine) start(t *testing.T, format string, args ...any) string {
	t.Helper()
	line := fmt.Sprintf(format, args...)
	// The server is stopped when its input ends.
	cmd := m.command("exec 3<&0; { read -r _ <&3; kill $$; } >/dev/null 2>&1 & exec " + line)
	cmd.Stderr = t.Output()
	input, err := cmd.StdinPipe()
	labtest.Must(t, err)
	output, err := cmd.StdoutPipe()
	labtest.Must(t, err)
	labtest.Must(t, cmd.Start())
	t.Cleanup(func() {
		_ = input.Close()
		_, _ = io.Copy(io.Discard, output)
		_ = cmd.Wait() // it was stopped
	})
	first, err := bufio.NewReader(output).ReadString('\n')
	if err != nil {
		t.Fatalf("%s ended without a word", line)
	}
	return first
}

// up runs "xfab up" on both guests, for the length of the test.
func up(t *testing.T, device string, flags ...string) {
	t.Helper()
	needNetwork(t, device)
	t.Cleanup(func() { runBoth(t, "xfab down "+device) })
	runBoth(t, "xfab up "+device+" "+strings.Join(flags, " "))
}

// status returns the state of a guest's only agent.
func (m machine) status(t *testing.T) agent.Status {
	t.Helper()
	var report struct{ Interfaces []agent.Status }
	labtest.Must(t, json.Unmarshal([]byte(m.run(t, "xfab status --json")), &report))
	if len(report.Interfaces) != 1 {
		t.Fatalf("got the agents %+v, want one", report.Interfaces)
	}
	return report.Interfaces[0]
}

// benchCommand is patient, since a starved emulator is silent for seconds.
const benchCommand = "xfab bench --peer-timeout 60s"

// exercise runs a client that moves and checks short and long data in every way.
func exercise(t *testing.T, user, backend, host string) []bench.Result {
	t.Helper()
	return measure(t, user+benchCommand+" --backend %s %s --test bw --size 64,20k --count 8 --window 4", backend, host)
}

func measure(t *testing.T, format string, args ...any) (results []bench.Result) {
	t.Helper()
	for line := range strings.Lines(near.run(t, format+" --verify --json", args...)) {
		var r bench.Result
		labtest.Must(t, json.Unmarshal([]byte(line), &r))
		if !r.Verified || r.Ops == 0 {
			t.Errorf("not verified: %s", line)
		}
		results = append(results, r)
	}
	if len(results) == 0 {
		t.Fatal("no results")
	}
	return results
}

// wantXDP checks that AF_XDP carried the results. The kernel's socket has only the
// keepalives: each side sends about five a second, and each has an answer.
func wantXDP(t *testing.T, results []bench.Result) {
	t.Helper()
	for _, r := range results {
		// A new session's probes of the MTU and of AF_XDP, with their answers, may fall into its first test.
		const probes = 12
		keepalives := probes + 4*uint64(1+5*r.Seconds)
		if !strings.HasPrefix(r.PathDetail, "xdp on ") || r.PacketsXDP == 0 || r.PacketsKernel > keepalives+r.PacketsXDP/20 {
			t.Errorf("%s of %d bytes took %s: %d packets by AF_XDP and %d by the kernel, in %.2f s", r.Op, r.Size, r.PathDetail, r.PacketsXDP, r.PacketsKernel, r.Seconds)
		}
	}
}

// wantUDP checks that the kernel carried the results, and that they say why.
func wantUDP(t *testing.T, results []bench.Result, why string) {
	t.Helper()
	awaited := true
	for i, r := range results {
		if r.PacketsXDP != 0 || r.PacketsKernel == 0 {
			t.Errorf("%s of %d bytes took %d packets by AF_XDP and %d by the kernel", r.Op, r.Size, r.PacketsXDP, r.PacketsKernel)
		}
		// Open does not wait for the agent, so the first results may come before its answer.
		if awaited = awaited && i < len(results)-1 && strings.Contains(r.PathDetail, "not ready yet"); !awaited {
			wantWords(t, r.PathDetail, "udp", why)
		}
	}
}

// wantMode checks the mode of the first guest's agent, as it and the kernel report it.
func wantMode(t *testing.T, mode string, why ...string) {
	t.Helper()
	status := near.status(t)
	generic := strings.Contains(near.run(t, "ip link show dev %s", status.Interface), "xdpgeneric")
	if status.Mode != mode || generic != (mode == agent.Generic) || status.Packets.Redirected == 0 {
		t.Errorf("want packets in %s mode; got %+v, and the kernel says generic is %v", mode, status, generic)
	}
	wantWords(t, status.Why, why...)
}
