package multiproc

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// A supervisor runs a test from the test's own process, on the test's goroutine.
type supervisor struct {
	t         testing.TB
	setup     Setup
	test      Test
	network   *lab.Network // nil outside the lab
	processes []*process
	notes     Notes
	events    chan event
	mend      func() // ends the cut, if there is one
}

// An process is the process of one side.
type process struct {
	*lab.Process
	side   int
	far    bool
	stdin  io.WriteCloser
	output []string // complete once the process has exited
	exited bool
	killed bool
	paused bool
}

// An event is a note from an process or, without one, its exit.
type event struct {
	from *process
	note *note
}

func supervise(t testing.TB, setup Setup, sc Test) *Notes {
	if sc.Cuts && !setup.Lab && (setup.Far == nil || setup.Far.Cut == "") {
		t.Skip("there is no link to cut here: run in the lab, or give -cut and -mend")
	}
	d := &supervisor{t: t, setup: setup, test: sc, events: make(chan event, 64)}
	if setup.Lab {
		d.buildLab()
	}
	defer d.cleanUp()
	for side := range sc.Sides {
		d.processes = append(d.processes, d.start(side))
	}
	d.run()
	if t.Failed() {
		t.FailNow()
	}
	return &d.notes
}

func (d *supervisor) buildLab() {
	hosts := 0
	for side := range d.test.Sides {
		hosts = max(hosts, d.test.host(side)+1)
	}
	d.network = labtest.Bridged(d.t, hosts, lab.LinkOptions{})
	if d.setup.Backend == "auto" {
		for _, h := range d.network.Hosts {
			d.startAgent(h)
		}
	}
	if d.test.Prepare != nil {
		d.test.Prepare(d.t, d.network)
	}
}

// startAgent does what "xfab up" does, without which "auto" would be "udp".
func (d *supervisor) startAgent(h *lab.Host) {
	var a *agent.Agent
	cfg := agent.Config{Interface: lab.Interface}
	if d.setup.TC {
		cfg.Mode = agent.TC
	}
	labtest.Must(d.t, h.Do(func() (err error) {
		a, err = agent.Start(cfg)
		return err
	}))
	d.t.Cleanup(a.Close)
}

func (d *supervisor) start(side int) *process {
	binary, err := os.Executable()
	labtest.Must(d.t, err)
	a := &process{side: side}
	tk := sideArgs{Test: d.t.Name(), Short: testing.Short(), Setup: d.setup, Side: side, IP: "127.0.0.1"}
	cmd, start := exec.Command(binary, sideArgument), lab.Start
	switch host, far := d.test.host(side), d.setup.Far; {
	case d.network != nil:
		tk.IP, start = d.network.Hosts[host].IPv4.String(), d.network.Hosts[host].Start
	case far != nil && host == 0:
		tk.IP = far.NearIP
	case far != nil:
		tk.IP, a.far, cmd = far.FarIP, true, far.command(far.Binary, sideArgument)
	}

	output, w, err := os.Pipe()
	labtest.Must(d.t, err)
	defer w.Close()
	cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	cmd.Stdout, cmd.Stderr = w, w
	a.stdin, err = cmd.StdinPipe()
	labtest.Must(d.t, err)
	a.Process, err = start(cmd, lab.StartOptions{})
	labtest.Must(d.t, err)
	a.tell(tk)
	go a.listen(output, d.events)
	return a
}

func (f *Far) command(args ...string) *exec.Cmd {
	return exec.Command("sh", append([]string{"-c", "exec " + f.Launcher + ` "$@"`, "sh"}, args...)...)
}

// tell ignores errors: an process that has gone is reported by its exit.
func (a *process) tell(v any) { _ = json.NewEncoder(a.stdin).Encode(v) }

func (a *process) listen(output *os.File, events chan<- event) {
	defer output.Close()
	go func() {
		// A launcher may leave a helper behind that holds the pipe open.
		<-a.Done()
		_ = output.SetReadDeadline(time.Now().Add(10 * time.Second))
	}()
	lines := bufio.NewScanner(output)
	lines.Buffer(nil, 64<<20)
	for lines.Scan() {
		text, encoded, found := strings.Cut(lines.Text(), noteMark)
		if n := new(note); found && json.Unmarshal([]byte(encoded), n) == nil {
			events <- event{a, n}
		} else if !isChatter(text) {
			a.output = append(a.output, lines.Text())
		}
	}
	<-a.Done()
	events <- event{from: a}
}

// isChatter recognizes what package testing prints around a side's own words.
func isChatter(line string) bool {
	for _, start := range []string{"=== ", "--- ", "PASS", "FAIL", "goos:", "goarch:", "pkg:", "cpu:", "Benchmark"} {
		if strings.HasPrefix(strings.TrimSpace(line), start) {
			return true
		}
	}
	return false
}

// run passes notes on until every process has exited. The processes keep their
// endpoints open until their input ends: when all are done, or one has failed.
func (d *supervisor) run() {
	ctx, cancel := context.WithTimeout(context.Background(), d.test.hangTimeout(d.setup)+d.setup.Time(30*time.Second))
	defer cancel()
	for running := len(d.processes); running > 0; {
		select {
		case <-ctx.Done():
			d.t.Fatal("the test did not end")
		case e := <-d.events:
			switch {
			case e.note == nil:
				running--
				d.exit(e.from)
			case e.note.Request != nil:
				d.serve(e.note.Request)
				e.from.tell(note{Name: e.note.Name})
			default:
				d.notes.put(e.note.Name, e.note.Value)
				for _, a := range d.processes {
					a.tell(e.note)
				}
			}
		}
		if d.t.Failed() || d.notes.has(failedNote) || d.allDone() {
			d.stopAll()
		}
	}
}

func (d *supervisor) allDone() bool {
	for _, a := range d.processes {
		if !a.killed && !a.paused && !d.notes.has(Name(doneNote, a.side)) {
			return false
		}
	}
	return true
}

func (d *supervisor) stopAll() {
	for _, a := range d.processes {
		if a.paused {
			d.signal(a, syscall.SIGCONT)
		}
		_ = a.stdin.Close()
	}
}

func (d *supervisor) exit(a *process) {
	a.exited = true
	if len(a.output) > 0 {
		fmt.Fprintf(d.t.Output(), "side %d:\n%s\n", a.side, strings.Join(a.output, "\n"))
	}
	switch err := a.Wait(); {
	case a.killed && !d.notes.has(Name(failedNote, a.side)):
	case err != nil:
		d.t.Errorf("side %d: %v", a.side, err)
	case !d.notes.has(Name(doneNote, a.side)):
		d.t.Errorf("side %d ended without playing its part", a.side)
	}
}

// cleanUp ends whatever a failure has left running.
func (d *supervisor) cleanUp() {
	d.stopAll()
	for _, a := range d.processes {
		a.Kill()
	}
	for _, a := range d.processes {
		for !a.exited {
			if e := <-d.events; e.note == nil {
				d.exit(e.from)
			}
		}
	}
	if d.mend != nil {
		d.mend()
	}
}
