package engine

import (
	"container/heap"
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// timer bounds a handshake or a farewell. Operations have none.
type timer struct {
	at    mono.Time
	fire  func() // nil while stopped
	index int
}

type timerHeap []*timer

func (h timerHeap) Len() int           { return len(h) }
func (h timerHeap) Less(i, j int) bool { return h[i].at < h[j].at }

func (h timerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *timerHeap) Push(x any) {
	t := x.(*timer)
	t.index = len(*h)
	*h = append(*h, t)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last] = nil
	*h = (*h)[:last]
	return t
}

func (h timerHeap) due() mono.Time {
	if len(h) == 0 {
		return mono.Never
	}
	return h[0].at
}

func (e *Engine) startTimer(t *timer, after time.Duration, fire func()) {
	e.stopTimer(t)
	t.at, t.fire = e.now.Add(after), fire
	heap.Push(&e.timers, t)
}

func (e *Engine) stopTimer(t *timer) {
	if t.fire != nil {
		t.fire = nil
		heap.Remove(&e.timers, t.index)
	}
}

func (e *Engine) runTimers() {
	for e.timers.due() <= e.now {
		fire := e.timers[0].fire
		e.stopTimer(e.timers[0])
		fire()
	}
}

func (p *Peer) timeout() time.Duration { return p.engine.config.Backend.PeerTimeout }

// giveUpAfter sets p's timer. The wait starts when a Poll next returns, since
// inside an event the engine's time is that of the Poll before, maybe long ago.
func (p *Peer) giveUpAfter(wait time.Duration, fire func()) {
	e := p.engine
	e.startTimer(&p.timer, 0, func() { e.startTimer(&p.timer, wait, fire) })
}
