package engine

import (
	"time"

	"github.com/xfab-io/xfab/fabric/internal/container"
)

// timer bounds a handshake or a stall. Operations have none. Its Item is nil while it is stopped.
type timer = container.Timer[func()]

func (e *Engine) startTimer(t *timer, after time.Duration, fire func()) {
	t.Item = fire
	e.timers.Set(t, e.now.Add(after))
}

func (e *Engine) stopTimer(t *timer) {
	t.Item = nil
	e.timers.Stop(t)
}

func (e *Engine) runTimers() {
	for e.timers.Due() <= e.now {
		t := e.timers.First()
		fire := t.Item
		e.stopTimer(t)
		fire()
	}
}

func (p *Peer) timeout() time.Duration { return p.engine.config.Transport.PeerTimeout }

// giveUpAfter sets p's timer. The wait starts when a Poll next returns, since
// inside an event the engine's time is that of the Poll before, maybe long ago.
func (p *Peer) giveUpAfter(wait time.Duration, fire func()) {
	e := p.engine
	e.startTimer(&p.timer, 0, func() { e.startTimer(&p.timer, wait, fire) })
}
