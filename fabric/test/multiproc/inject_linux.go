package multiproc

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// A request asks the supervisor for an injected fault.
type request struct {
	Action action
	Sides  []int
	For    time.Duration
}

type action int

const (
	kill action = iota
	pause
	resume
	freeze
	cut
	mend
)

// Kill ends a side by SIGKILL. It may be this one.
func (s *Side) Kill(side int) { s.ask(request{Action: kill, Sides: []int{side}}) }

// Pause stops another side by SIGSTOP, and returns once it stands still.
func (s *Side) Pause(side int) { s.ask(request{Action: pause, Sides: []int{side}}) }

// Resume undoes Pause.
func (s *Side) Resume(side int) { s.ask(request{Action: resume, Sides: []int{side}}) }

// Freeze pauses sides, which may include this one, and resumes them after d.
func (s *Side) Freeze(d time.Duration, sides ...int) {
	s.ask(request{Action: freeze, Sides: sides, For: d})
}

// Cut silently drops every frame to and from a side's host. The Test must set Cuts.
func (s *Side) Cut(side int) { s.ask(request{Action: cut, Sides: []int{side}}) }

// Mend undoes Cut. In the lab it fails the test if no frame was dropped.
func (s *Side) Mend() { s.ask(request{Action: mend}) }

func (s *Side) ask(r request) {
	s.Helper()
	for _, side := range r.Sides {
		s.Await(Name(pidNote, side))
	}
	name := Name("request", int(s.requests.Add(1)))
	s.write(note{Name: name, Request: &r})
	s.Await(name)
}

func (d *supervisor) serve(r *request) {
	signalAll := func(sig syscall.Signal) {
		for _, side := range r.Sides {
			d.signal(d.processes[side], sig)
		}
	}
	switch r.Action {
	case kill:
		signalAll(syscall.SIGKILL)
	case pause:
		signalAll(syscall.SIGSTOP)
	case resume:
		signalAll(syscall.SIGCONT)
	case freeze:
		signalAll(syscall.SIGSTOP)
		time.Sleep(r.For)
		signalAll(syscall.SIGCONT)
	case cut:
		d.cut(d.test.host(r.Sides[0]))
	case mend:
		d.mend()
		d.mend = nil
	}
}

func (d *supervisor) signal(a *process, sig syscall.Signal) {
	if a.killed || a.exited {
		return
	}
	a.paused, a.killed = sig == syscall.SIGSTOP, sig == syscall.SIGKILL
	if a.far {
		pid := string(d.notes.slot(Name(pidNote, a.side)).value)
		d.shell(d.setup.Far.command("kill", fmt.Sprintf("-%d", sig), pid))
		return
	}
	if err := a.Signal(sig); err != nil {
		d.t.Errorf("side %d: %v", a.side, err)
	}
	// A signal takes effect later than the call that sends it.
	for a.paused && !standsStill(a.Pid()) {
		time.Sleep(time.Millisecond)
	}
	if a.killed {
		<-a.Done()
	}
}

func standsStill(pid int) bool {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", pid)) // the pattern is well formed
	for _, thread := range threads {
		stat, err := os.ReadFile(thread)
		if err == nil && !strings.Contains(string(stat), ") T ") && !strings.Contains(string(stat), ") Z ") {
			return false
		}
	}
	return true
}

func (d *supervisor) cut(host int) {
	if far := d.setup.Far; far != nil {
		d.mend = func() { d.shell(exec.Command("sh", "-c", far.Mend)) }
		d.shell(exec.Command("sh", "-c", far.Cut))
		return
	}
	mend := labtest.Cut(d.t, d.network, d.network.Hosts[host])
	d.mend = func() {
		if mend() == 0 {
			d.t.Error("the cut dropped no frame")
		}
	}
}

func (d *supervisor) shell(cmd *exec.Cmd) {
	if out, err := cmd.CombinedOutput(); err != nil {
		d.t.Errorf("%v: %v\n%s", cmd, err, out)
	}
}
