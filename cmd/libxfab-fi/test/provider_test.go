//go:build provider && linux

package test

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

var libfabric2 = flag.String("libfabric2", "", "a `folder` with libfabric 2.x, to load in place of the system's")

const timeout = 90 * time.Second

// Without this, a library that Debian's libfabric links takes over the fault signals.
const noPSMHandlers = "IPATH_NO_BACKTRACE=1"

// A run is a program on one host.
type run struct {
	*lab.Process
	t      *testing.T
	name   string
	output bytes.Buffer
}

func start(t *testing.T, h *lab.Host, cmd *exec.Cmd, env ...string) *run {
	t.Helper()
	bin, err := filepath.Abs("../../../bin")
	labtest.Must(t, err)
	if _, err := os.Stat(filepath.Join(bin, "libxfab-fi.so")); err != nil {
		t.Fatalf("%v; run make test-provider", err)
	}
	r := &run{t: t, name: fmt.Sprintf("%s on %s", filepath.Base(cmd.Path), h.Name)}
	cmd.Env = append(append(os.Environ(), "FI_PROVIDER_PATH="+bin), env...)
	if *libfabric2 != "" {
		cmd.Env = append(cmd.Env, "LD_LIBRARY_PATH="+*libfabric2)
	}
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = t.TempDir(), &r.output, &r.output, time.Second
	r.Process, err = h.Start(cmd, lab.StartOptions{})
	labtest.Must(t, err)
	t.Cleanup(func() {
		if r.stop(); t.Failed() || bytes.Contains(r.output.Bytes(), []byte("xfab: ")) {
			t.Logf("%s:\n%s", r.name, &r.output)
		}
	})
	return r
}

// stop gives mpirun the time to end its ranks.
func (r *run) stop() {
	_ = r.Signal(syscall.SIGTERM) // fails only if it has ended
	select {
	case <-r.Done():
	case <-time.After(5 * time.Second):
	}
	r.Kill()
}

// succeed waits for the program to succeed, and returns its output.
func (r *run) succeed() string {
	r.t.Helper()
	select {
	case <-r.Done():
	case <-time.After(timeout):
		r.t.Fatalf("%s has not ended after %v", r.name, timeout)
	}
	if err := r.Wait(); err != nil {
		r.t.Fatalf("%s: %v", r.name, err)
	}
	return r.output.String()
}

func compile(t *testing.T, compiler string, args ...string) string {
	t.Helper()
	labtest.NeedTool(t, compiler)
	program := filepath.Join(t.TempDir(), "program")
	cmd := exec.Command(compiler, append([]string{"-O1", "-Wall", "-Werror", "-o", program}, args...)...)
	cmd.Dir = "testdata"
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return program
}

// useXDP runs an agent on every host, and fails the test unless each sees AF_XDP used.
func useXDP(t *testing.T, nw *lab.Network) (agents []*agent.Agent) {
	t.Helper()
	for _, h := range nw.Hosts {
		var a *agent.Agent
		labtest.Must(t, h.Do(func() (err error) {
			a, err = agent.Start(agent.Config{Interface: lab.Interface, Mode: "auto"})
			return err
		}))
		t.Cleanup(func() {
			if packets := a.Status().Packets; packets.Redirected == 0 && !t.Failed() {
				t.Errorf("nothing reached %s by AF_XDP: %+v", h.Name, packets)
			}
			a.Close()
		})
		agents = append(agents, a)
	}
	return agents
}

func TestInfo(t *testing.T) {
	labtest.NeedTool(t, "fi_info")
	h := labtest.Pair(t, lab.LinkOptions{}).Hosts[0]
	if version := start(t, h, exec.Command("fi_info", "--version")).succeed(); *libfabric2 != "" && !strings.Contains(version, "libfabric: 2.") {
		t.Fatal("libfabric 2 is not what gets loaded")
	}
	out := start(t, h, exec.Command("fi_info", "-p", "xfab")).succeed()
	for _, want := range []string{"provider: xfab\n", "domain: " + lab.Interface, "FI_EP_RDM", "FI_EP_MSG"} {
		if !strings.Contains(out, want) {
			t.Errorf("%q is missing", want)
		}
	}
	if strings.Contains(out, "ofi_") {
		t.Error("a utility provider is layered on it")
	}
}

// TestCalls runs each test of the C program, whose two sides share a socket.
func TestCalls(t *testing.T) {
	nw := labtest.Pair(t, lab.LinkOptions{})
	args := strings.Fields("harness.c messages.c multirecv.c waiting.c memory.c atomics.c connections.c mistakes.c guest.c -lfabric")
	program := compile(t, "cc", args...)
	useXDP(t, nw)
	names := strings.Fields(start(t, nw.Hosts[0], exec.Command(program)).succeed())
	if len(names) == 0 {
		t.Fatal("the program lists no tests")
	}
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
			labtest.Must(t, err)
			var sides [2]*run
			for i, side := range []string{"near", "far"} {
				cmd, socket := exec.Command(program, side, name), os.NewFile(uintptr(pair[i]), side)
				cmd.Stdin = socket
				sides[i] = start(t, nw.Hosts[i], cmd, "FAR="+nw.Hosts[1].IPv4.String(), noPSMHandlers)
				socket.Close()
			}
			select { // the one that fails first knows why
			case <-sides[0].Done():
			case <-sides[1].Done():
				sides[1].succeed()
			case <-time.After(timeout):
			}
			sides[0].succeed()
			sides[1].succeed()
		})
	}
}

func TestPingpong(t *testing.T) {
	labtest.NeedTool(t, "fi_pingpong")
	for _, mode := range []string{"rdm/msg", "rdm/tagged", "msg/msg", "msg/tagged"} {
		t.Run(mode, func(t *testing.T) {
			nw := labtest.Pair(t, lab.LinkOptions{})
			useXDP(t, nw)
			endpoint, kind, _ := strings.Cut(mode, "/")
			args := []string{"-p", "xfab", "-c", "-S", "all", "-I", "3", "-e", endpoint, "-m", kind}
			server := start(t, nw.Hosts[0], exec.Command("fi_pingpong", args...))
			awaitListener(t, server)
			client := start(t, nw.Hosts[1], exec.Command("fi_pingpong", append(args, nw.Hosts[0].IPv4.String())...))
			for _, out := range []string{client.succeed(), server.succeed()} {
				rows := strings.Split(strings.TrimSpace(out), "\n")[1:]
				for _, row := range rows {
					if cells := strings.Fields(row); len(cells) < 3 || cells[2] != "=3" {
						t.Errorf("not a row with every message answered: %q", row)
					}
				}
				if len(rows) < 40 || !strings.HasPrefix(rows[len(rows)-1], "6m ") {
					t.Errorf("%d rows are not every size up to 6 MiB", len(rows))
				}
			}
		})
	}
}

// awaitListener waits for fi_pingpong's control port, 47592, which its client tries only once.
func awaitListener(t *testing.T, server *run) {
	t.Helper()
	for deadline := time.Now().Add(timeout); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		table, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/tcp", server.Pid()))
		labtest.Must(t, err)
		if bytes.Contains(table, []byte(":B9E8 00000000:0000 0A")) {
			return
		}
	}
	t.Fatal("the server does not listen")
}

func TestMPI(t *testing.T) {
	program := compile(t, "mpicc", "mpi.c")
	for name, loss := range map[string]float64{"clean": 0, "lossy": 0.01} {
		t.Run(name, func(t *testing.T) {
			nw := labtest.Bridged(t, 2, lab.LinkOptions{})
			for _, a := range useXDP(t, nw) {
				defer func() {
					if packets := a.Status().Packets; packets.Ring == 0 {
						t.Errorf("a host's second rank got nothing by its ring: %+v", packets)
					}
				}()
			}
			if loss > 0 {
				labtest.Segment(t, nw)
				defer labtest.Impair(t, nw, labtest.Faults{Loss: loss}).Check()
			}
			cmd, err := nw.MPIRun(t.TempDir(), 2, "--mca", "pml", "cm", "--mca", "mtl", "ofi",
				"--mca", "mtl_ofi_provider_include", "xfab", "-x", "FI_PROVIDER_PATH", program)
			labtest.Must(t, err)
			out := start(t, nw.Hosts[0], cmd).succeed()
			for rank := range 4 {
				if !strings.Contains(out, fmt.Sprintf("rank %d of 4, one of 2 on its host: right", rank)) {
					t.Errorf("rank %d did not finish", rank)
				}
			}
			if strings.Contains(out, "xfab:") {
				t.Error("the provider complained")
			}
		})
	}
}
