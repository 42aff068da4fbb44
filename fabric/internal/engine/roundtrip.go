package engine

import (
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// Shared memory and hardware do not measure round trips, so on request the engine
// times a flush frame, which the peer answers at once.

type roundTrip struct {
	number uint64 // of the flush that is being timed, or 0
	sentAt mono.Time
	latest time.Duration
	timer  timer
}

// TimeRoundTrip reports whether it has begun a measurement, which it does only if the transport has none.
func (p *Peer) TimeRoundTrip(now mono.Time) bool {
	if p.state != open || p.Info().RTT > 0 {
		return false
	}
	p.observe()
	r := &p.roundTrip
	if r.number != 0 || r.timer.Item != nil || !p.putFrame(&frame{kind: frameFlush, number: p.flushCount + 1}) {
		return false
	}
	p.flushCount++
	r.number, r.sentAt = p.flushCount, now
	return true
}

// RoundTrip returns what TimeRoundTrip last measured, or 0.
func (p *Peer) RoundTrip() time.Duration {
	if p.observations == nil {
		return 0
	}
	return p.roundTrip.latest
}

// endRoundTrip takes the time from a timer, since inside an event it is that of the Poll before.
func (p *Peer) endRoundTrip(flushed uint64) {
	if p.observations == nil {
		return
	}
	if r := &p.roundTrip; r.number != 0 && flushed >= r.number {
		r.number = 0
		p.engine.startTimer(&r.timer, 0, func() { r.latest = max(p.engine.now.Sub(r.sentAt), 0) })
	}
}
