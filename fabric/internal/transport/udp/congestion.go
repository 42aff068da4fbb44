package udp

import (
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// minCharge is what the smallest packet counts for, as it takes a whole
	// buffer at the receiver.
	minCharge = 1 << 10

	initialWindow = 48 << 10
	minWindow     = 4 << 10
	maxWindow     = 4 << 20
	// ackEvery bounds the bytes between two requests for an acknowledgement.
	ackEvery = 128 << 10

	// A path is paced if it is longer than pacedRTT, or for pacedAfterLoss.
	pacedRTT       = 500 * time.Microsecond
	pacedAfterLoss = 100 * time.Millisecond
	// paceSlack is how far pacing may lag and catch up, as timers are coarse.
	paceSlack = 250 * time.Microsecond
)

// congestion is a session's congestion window: additive increase,
// multiplicative decrease. A loss with no queue on the path is more likely noise
// than congestion, and costs less.
type congestion struct {
	size, threshold, inFlight int
	// earned is the acknowledged bytes toward the next increase.
	earned int
	// startAt is when the path was new. Packets from before say nothing of it.
	startAt mono.Time
	// full is when the window was last half full; only such a one grows.
	full mono.Time
	// cutAt is when the window was last cut, and the others what it was before.
	cutAt                     mono.Time
	uncutSize, uncutThreshold int
	// unasked is the bytes in flight that no AckNow has followed.
	unasked int
	// paceAt is when the next packet may leave. heldUntil is the same while that holds one back.
	paceAt, heldUntil mono.Time
}

// restart gives a new path its first window. What is in flight stays so.
func (c *congestion) restart(now mono.Time) {
	*c = congestion{size: initialWindow, threshold: maxWindow, inFlight: c.inFlight, startAt: now, heldUntil: mono.Never}
}

func charge(size int) int { return max(size, minCharge) }

// allows tells whether a packet may leave now.
func (c *congestion) allows(now mono.Time) bool {
	if c.inFlight < c.size && c.paceAt > now {
		c.heldUntil = c.paceAt
	}
	return c.inFlight < c.size && c.paceAt <= now
}

// wantsAck tells whether the next packet should ask for an acknowledgement, as four in a window do.
func (c *congestion) wantsAck(bytes int) bool {
	return min(c.unasked, c.inFlight)+bytes >= min(c.size/4, ackEvery)
}

// sent counts a packet.
func (c *congestion) sent(now mono.Time, bytes int, r *rtt) {
	if c.wantsAck(bytes) {
		c.unasked = 0
	} else {
		c.unasked = min(c.unasked, c.inFlight) + bytes
	}
	if c.inFlight += bytes; 2*c.inFlight >= c.size {
		c.full = now
	}
	if lossy := c.cutAt != 0 && now.Sub(c.cutAt) < pacedAfterLoss; lossy || r.least >= pacedRTT {
		slack := paceSlack
		if c.cutAt == 0 {
			slack = max(slack, c.gap(initialWindow, r)) // A path that has lost nothing takes such a burst.
		}
		c.paceAt = max(c.paceAt, now.Add(-slack)).Add(c.gap(bytes, r))
	}
}

// gap is the time of so many bytes at twice the window's own rate, so that pacing spreads bursts and never limits.
func (c *congestion) gap(bytes int, r *rtt) time.Duration {
	return min(r.smoothed, r.latest) * time.Duration(bytes) / time.Duration(2*c.size)
}

// acked counts a packet that arrived.
func (c *congestion) acked(bytes int, sentAt mono.Time) {
	c.inFlight -= bytes
	if sentAt <= c.cutAt || sentAt < c.startAt || sentAt > c.full {
		return
	}
	if c.size < c.threshold {
		c.size = min(c.size+bytes, maxWindow)
	} else if c.earned += bytes; c.earned >= c.size {
		c.size, c.earned = min(c.size+bytes, maxWindow), 0
	}
}

// lost counts a packet that did not, and reports whether that cut the window,
// which happens once a round trip.
func (c *congestion) lost(now mono.Time, bytes int, sentAt mono.Time, r *rtt) (cut bool) {
	c.inFlight -= bytes
	if sentAt <= c.cutAt || sentAt < c.startAt {
		return false
	}
	tenths := 9
	if r.queueing() || c.size < c.threshold {
		tenths = 7
	}
	c.cutAt, c.uncutSize, c.uncutThreshold = now, c.size, c.threshold
	c.size = max(c.size*tenths/10, minWindow)
	c.threshold, c.earned = c.size, 0
	return true
}

// undo takes back the last cut, whose packet had only been overtaken.
func (c *congestion) undo() {
	c.size, c.threshold = max(c.size, c.uncutSize), max(c.threshold, c.uncutThreshold)
}
