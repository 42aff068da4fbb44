package lab

import (
	"fmt"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"
)

// StartOptions says as whom and where a process runs.
type StartOptions struct {
	User *syscall.Credential // nil: as this process
	// UserNamespace, if not nil, maps the users and groups of a new one, in which User is meant.
	UserNamespace []syscall.SysProcIDMap
	CPUs          []int // the cores that it may use; nil: those of this process
}

// A Process runs in a namespace and is killed when this process ends.
type Process struct {
	cmd  *exec.Cmd
	done chan struct{}
	err  error
}

// Start starts cmd in the namespace. Wait for the Process, not for cmd.
// Since cmd is reaped as soon as it ends, give it an os.Pipe rather than call its StdoutPipe.
func (n *Namespace) Start(cmd *exec.Cmd, opt StartOptions) (*Process, error) {
	return start(n.Do, cmd, opt)
}

// Start is Namespace.Start for this process's own namespace. It needs no privilege.
func Start(cmd *exec.Cmd, opt StartOptions) (*Process, error) {
	return start(onSpareThread, cmd, opt)
}

func start(onThread func(func() error) error, cmd *exec.Cmd, opt StartOptions) (*Process, error) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	if opt.User != nil {
		cmd.SysProcAttr.Credential = opt.User
	}
	if ids, attr := opt.UserNamespace, cmd.SysProcAttr; ids != nil {
		attr.Cloneflags, attr.UidMappings, attr.GidMappings = syscall.CLONE_NEWUSER, ids, ids
	}
	p := &Process{cmd: cmd, done: make(chan struct{})}
	started := make(chan struct{})
	go func() {
		defer close(p.done)
		p.err = onThread(func() error {
			if err := pin(opt.CPUs); err != nil {
				return err
			}
			if err := cmd.Start(); err != nil {
				return err
			}
			close(started)
			// The death signal comes when the forking thread ends, so that thread must wait.
			return cmd.Wait()
		})
	}()
	select {
	case <-started:
	case <-p.done:
	}
	if cmd.Process == nil {
		return nil, fmt.Errorf("start %s: %w", cmd.Path, p.err)
	}
	return p, nil
}

// Pid returns the process's id.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Signal sends the process a signal.
func (p *Process) Signal(sig syscall.Signal) error { return p.cmd.Process.Signal(sig) }

// Done is closed once the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Wait waits for the process to end and returns what exec.Cmd.Wait did. It may be called again.
func (p *Process) Wait() error {
	<-p.done
	return p.err
}

// Kill ends the process, if it still runs, and waits for it.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // fails only if it has ended
	<-p.done
}

// CPUs lists the cores that this process may use.
func CPUs() ([]int, error) {
	var set unix.CPUSet
	if err := unix.SchedGetaffinity(0, &set); err != nil {
		return nil, fmt.Errorf("list the usable cores: %w", err)
	}
	var cpus []int
	for cpu := 0; len(cpus) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, nil
}

// pin confines the calling thread, and so the processes that it starts.
func pin(cpus []int) error {
	if len(cpus) == 0 {
		return nil
	}
	var set unix.CPUSet
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	if err := unix.SchedSetaffinity(0, &set); err != nil {
		return fmt.Errorf("pin to cores %v: %w", cpus, err)
	}
	return nil
}
