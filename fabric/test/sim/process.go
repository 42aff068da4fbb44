package sim

import (
	"log/slog"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp"
	"github.com/xfab-io/xfab/internal/mono"
)

// stepTime is what one round of polling and sending takes.
const stepTime = 2 * time.Microsecond

// Process is an endpoint on a host: the real engine on the real protocol.
type Process struct {
	*engine.Engine
	Host *Host
	Port *Port

	world *World
	// calls are the application's, which may not run inside the engine's callbacks.
	calls []func()
	// stepAt is when the next step is planned, and pausedUntil when one can next run.
	stepAt, pausedUntil mono.Time
	dead                bool
}

// Start runs a process on the host. It fills in what cfg leaves out.
func (h *Host) Start(cfg engine.Config) (*Process, error) {
	w := h.world
	p := &Process{Host: h, Port: h.Open(), world: w, stepAt: mono.Never}
	p.Port.OnArrival = func() { p.plan(w.now.Add(stepTime)) }
	cfg.Now, cfg.Transport.Logger = w.now, slog.New(slog.DiscardHandler)
	_, _ = w.Entropy.Read(cfg.Seed[:])
	var err error
	p.Engine, err = engine.New(cfg, func(cfg transport.Config) (transport.Transport, error) {
		return udp.New(cfg, p.Port, w.Now, w.Entropy)
	})
	return p, err
}

// Do has the application make a call as soon as the process runs.
func (p *Process) Do(call func()) {
	p.calls = append(p.calls, call)
	p.plan(p.world.now)
}

// Pause stops the process for d, as SIGSTOP does.
func (p *Process) Pause(d time.Duration) { p.pausedUntil = max(p.pausedUntil, p.world.now.Add(d)) }

// Paused tells whether the process is stopped.
func (p *Process) Paused() bool { return p.world.now < p.pausedUntil }

// Kill ends the process without a word.
func (p *Process) Kill() {
	p.dead = true
	p.Port.Close()
}

// Dead tells whether the process was killed.
func (p *Process) Dead() bool { return p.dead }

func (p *Process) plan(at mono.Time) {
	if at = max(at, p.pausedUntil); at < p.stepAt {
		p.stepAt = at
		p.world.After(at.Sub(p.world.now), func() {
			if p.stepAt == at {
				p.stepAt = mono.Never
				p.step()
			}
		})
	}
}

// step runs only when an arrival, a call or the engine's own timer asks, so a
// forgotten timer shows as a hang.
func (p *Process) step() {
	switch {
	case p.dead:
		return
	case p.Paused():
		p.plan(p.pausedUntil)
		return
	}
	// An application may well post before anything has polled.
	if p.world.Chance(0.5) {
		p.Advance(p.world.now)
		p.runCalls()
		p.Flush()
	}
	p.Poll()
	p.runCalls()
	p.Flush()
	p.plan(max(p.Arm(), p.world.now.Add(stepTime)))
}

func (p *Process) runCalls() {
	for len(p.calls) > 0 {
		call := p.calls[0]
		p.calls = p.calls[1:]
		call()
	}
}
