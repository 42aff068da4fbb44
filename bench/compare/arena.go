//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/internal/lab"
)

// The arena is the veth pair on which every row runs.
type arena struct {
	options
	self           string
	network        *lab.Network
	server, client side
	// current is how the pair is set up, and agents hold the program if it is attached.
	current setup
	agents  []*lab.Job
	matches int
	// loads holds otherLoad before each round.
	loads []float64
}

// A side is one end of the pair, and the core of whatever is pinned there.
type side struct {
	*lab.Host
	name string
	core int
}

type setup struct {
	attach bool
	mtu    int
}

const standardMTU = 1500

func (r row) setup() setup { return setup{r.attach, cmp.Or(r.mtu, standardMTU)} }

func (s setup) order() int {
	if s.attach {
		return s.mtu
	}
	return 0
}

func newArena(o options) (*arena, error) {
	a := &arena{options: o, current: row{}.setup()}
	cores, err := lab.CPUs()
	if err != nil {
		return nil, err
	}
	if len(cores) < 2 {
		return nil, errors.New("each side needs a core, and this process may use only one")
	}
	if a.self, err = os.Executable(); err != nil {
		return nil, err
	}
	if a.network, err = lab.NewPair(lab.LinkOptions{MTU: standardMTU}); err != nil {
		return nil, err
	}
	a.server, a.client = side{a.network.Hosts[0], "server", cores[0]}, side{a.network.Hosts[1], "client", cores[1]}
	if o.profile {
		profiles := filepath.Join(o.out, "profiles")
		if err := errors.Join(os.RemoveAll(profiles), os.MkdirAll(profiles, 0o777)); err != nil {
			a.close()
			return nil, err
		}
	}
	return a, nil
}

func (a *arena) close() {
	a.detach()
	a.network.Close()
}

func (a *arena) detach() {
	for _, agent := range a.agents {
		agent.Kill()
	}
	a.agents, a.current.attach = nil, false
}

func (a *arena) arrange(ctx context.Context, want setup) error {
	if want == a.current {
		return nil
	}
	a.detach()
	for _, s := range []side{a.server, a.client} {
		if err := s.awaitNoProgram(ctx); err != nil {
			return err
		}
		if err := s.SetMTU(lab.Interface, want.mtu); err != nil {
			return err
		}
	}
	a.current.mtu = want.mtu
	if !want.attach {
		return nil
	}
	for _, s := range []side{a.server, a.client} {
		agent, err := lab.StartJob(s.Namespace, exec.Command(a.xfab, "up", lab.Interface, "--foreground"), lab.StartOptions{})
		if err != nil {
			return err
		}
		a.agents = append(a.agents, agent)
	}
	for _, agent := range a.agents {
		if _, err := agent.Line(ctx); err != nil { // it speaks once it is ready
			return err
		}
	}
	a.current = want
	return nil
}

func (s side) awaitNoProgram(ctx context.Context) error {
	return await(ctx, "the XDP program to be detached", func() (bool, error) {
		link, err := s.Netlink.LinkByName(lab.Interface)
		return err == nil && (link.Attrs().Xdp == nil || !link.Attrs().Xdp.Attached), err
	})
}

func await(ctx context.Context, what string, done func() (bool, error)) error {
	for {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-time.After(2 * time.Millisecond):
		case <-ctx.Done():
			return fmt.Errorf("wait for %s: %w", what, ctx.Err())
		}
	}
}

// missingError says that a row's program is not installed.
type missingError struct{ program, source string }

func (e missingError) Error() string {
	return fmt.Sprintf("%s is missing; it comes from %s", e.program, e.source)
}

// A match is one measurement of one row, by new processes.
type match struct {
	*arena
	ctx      context.Context
	row      row
	duration time.Duration
	// port is free for TCP and UDP on both sides.
	port int
	jobs []*lab.Job
}

func (a *arena) measure(ctx context.Context, r row, duration time.Duration) (bench.Result, error) {
	for program, source := range r.needs {
		if _, err := exec.LookPath(program); err != nil {
			return bench.Result{}, missingError{program, source}
		}
	}
	const firstPort, ports, patience = 10000, 20000, 20 * time.Second
	a.matches++
	m := &match{arena: a, row: r, duration: cmp.Or(r.duration, duration), port: firstPort + a.matches%ports}
	var cancel context.CancelFunc
	m.ctx, cancel = context.WithTimeout(ctx, patience+10*m.duration)
	defer cancel()
	defer func() {
		for _, job := range m.jobs {
			job.Kill()
		}
	}()
	if err := a.arrange(m.ctx, r.setup()); err != nil {
		a.detach()
		return bench.Result{}, err
	}
	if !r.attach { // the bare link brings a program of its own, which must be gone
		if err := errors.Join(a.server.awaitNoProgram(m.ctx), a.client.awaitNoProgram(m.ctx)); err != nil {
			return bench.Result{}, err
		}
	}
	result, err := r.run(m)
	if err == nil && result.Ops == 0 && result.Test != bench.Idle {
		err = errors.New("nothing got through")
	}
	result.Histogram = nil
	return result, err
}

// start runs a command on one side until the match ends. env is added to this process's.
func (m *match) start(s side, env []string, args ...string) (*lab.Job, error) {
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env = append(os.Environ(), env...)
	var opt lab.StartOptions
	if !m.row.unpinned {
		opt.CPUs = []int{s.core}
	}
	job, err := lab.StartJob(s.Namespace, cmd, opt)
	if err == nil {
		m.jobs = append(m.jobs, job)
	}
	return job, err
}
