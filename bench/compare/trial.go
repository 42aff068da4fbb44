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

// missingError says that a row's program is not installed.
type missingError struct{ program, source string }

func (e missingError) Error() string {
	return fmt.Sprintf("%s is missing; it comes from %s", e.program, e.source)
}

// A trial is one measurement of one row, by new processes.
type trial struct {
	*testbed
	ctx      context.Context
	row      row
	duration time.Duration
	// port is free for TCP and UDP on every host.
	port int
	jobs []*lab.Job
	// bothCores lets each process run on either core of the testbed.
	bothCores bool
}

// smoke is whether the run is too brief for figures, and only shows that rows work.
func (o options) smoke() bool { return o.duration < 100*time.Millisecond }

// scaled shrinks a number of peers, or a delay, for a smoke run.
func scaled[T int | time.Duration](o options, full T) T {
	if o.smoke() {
		return full / 50
	}
	return full
}

func (b *testbed) measure(ctx context.Context, r row) (bench.Result, error) {
	for program, source := range r.needs {
		if _, err := exec.LookPath(program); err != nil {
			return bench.Result{}, missingError{program, source}
		}
	}
	const firstPort, ports, timeout, longestSmoke = 10000, 20000, 20 * time.Second, 300 * time.Millisecond
	b.trials++
	m := &trial{testbed: b, row: r, duration: cmp.Or(r.duration, time.Duration(float64(b.duration)*cmp.Or(r.share, 1))), port: firstPort + b.trials%ports}
	if b.smoke() {
		m.duration = min(m.duration, longestSmoke)
	}
	var cancel context.CancelFunc
	m.ctx, cancel = context.WithTimeout(ctx, timeout+10*m.duration)
	defer cancel()
	defer func() {
		for _, job := range m.jobs {
			job.Kill()
		}
	}()
	if _, err := os.Stat(m.built(r.binary)); r.binary != "" && err != nil {
		return bench.Result{}, missingError{m.built(r.binary), "make compare, if what it needs is installed"}
	}
	want := setup{topology: r.topology}
	if r.attach {
		want.agent, want.flags = m.built("xfab"), r.upFlags
	}
	if err := b.arrange(m.ctx, want); err != nil {
		return bench.Result{}, err
	}
	result, err := r.run(m)
	if err == nil && result.Ops == 0 && result.Test != bench.Idle {
		err = errors.New("nothing got through")
	}
	result.Histogram = nil
	return result, err
}

// built is the path of one of the project's binaries, from the revision that the row measures.
func (m *trial) built(name string) string {
	if m.row.base {
		return filepath.Join(m.base, name)
	}
	return filepath.Join(m.bin, name)
}

// start runs a command on one side until the trial ends. env is added to this process's.
func (m *trial) start(s side, env []string, args ...string) (*lab.Job, error) {
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env = append(os.Environ(), env...)
	opt := lab.StartOptions{CPUs: []int{s.core}}
	switch {
	case m.row.topology == bridged || m.bothCores:
		opt.CPUs = m.cores
	case m.row.unpinned:
		opt.CPUs = nil
	}
	job, err := lab.StartJob(s.Namespace, cmd, opt)
	if err == nil {
		m.jobs = append(m.jobs, job)
	}
	return job, err
}
