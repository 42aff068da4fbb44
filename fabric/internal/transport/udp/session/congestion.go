package session

import (
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// minCharge is what the smallest packet counts for, as it takes a whole
	// buffer at the receiver.
	minCharge = 1 << 10

	initialWindow = 48 << 10
	minWindow     = 6 << 10
	maxWindow     = 4 << 20
	// ackEvery bounds the bytes between two requests for an acknowledgement.
	ackEvery = 128 << 10

	// A path is paced if it is longer than pacedRTT, or for pacedAfterLoss.
	pacedRTT       = 500 * time.Microsecond
	pacedAfterLoss = 100 * time.Millisecond
	// paceSlack is how far pacing may lag and catch up, as timers are coarse.
	paceSlack = 250 * time.Microsecond
)

// congestion is the window that a session's lanes share: additive increase,
// multiplicative decrease. A loss with no queue on the path is more likely noise
// than congestion, and costs less.
type congestion struct {
	size, threshold, limit int
	inFlight               int
	// earned is the acknowledged bytes toward the next increase.
	earned int
	// full is when the window was last half full; only such a one grows.
	full mono.Time
	// cutAt is when the window was last cut, and uncut its size before.
	cutAt mono.Time
	uncut int
	// unasked is the bytes in flight that no AckNow has followed.
	unasked int
	// paceAt is when the next packet may leave. held is set while that holds one back.
	paceAt mono.Time
	held   bool
}

// newCongestion returns a window that never exceeds what the peer can hold.
func newCongestion(peerCapacity int) congestion {
	limit := min(max(peerCapacity, initialWindow), maxWindow)
	return congestion{size: initialWindow, threshold: limit, limit: limit}
}

func charge(size uint16) int { return max(int(size), minCharge) }

// allows tells whether a packet may leave now.
func (c *congestion) allows(now mono.Time) bool {
	if c.inFlight >= c.size {
		return false
	}
	c.held = c.paceAt > now
	return !c.held
}

// calm tells whether one more packet would be too little to ask for an acknowledgement.
func (c *congestion) calm(bytes int) bool { return c.inFlight+bytes < c.askAfter() }

// askAfter is the bytes between two requests for an acknowledgement.
func (c *congestion) askAfter() int { return min(c.size/4, ackEvery) }

// sent counts a packet, and reports whether it should ask for an acknowledgement.
func (c *congestion) sent(now mono.Time, bytes int, r *rtt) (ask bool) {
	c.inFlight += bytes
	if 2*c.inFlight >= c.size {
		c.full = now
	}
	if r.least >= pacedRTT || c.cutAt != 0 && now.Sub(c.cutAt) < pacedAfterLoss {
		// Twice the window's own rate, so that pacing spreads bursts and never limits.
		gap := min(r.smoothed, r.latest) * time.Duration(bytes) / time.Duration(2*c.size)
		c.paceAt = max(c.paceAt, now.Add(-paceSlack)).Add(gap)
	}
	if c.unasked = min(c.unasked+bytes, c.inFlight); c.unasked < c.askAfter() {
		return false
	}
	c.unasked = 0
	return true
}

// acked counts a packet that arrived.
func (c *congestion) acked(bytes int, sentAt mono.Time) {
	c.inFlight -= bytes
	if sentAt <= c.cutAt || sentAt > c.full || c.size == c.limit {
		return
	}
	if c.size < c.threshold {
		c.size = min(c.size+bytes, c.limit)
	} else if c.earned += bytes; c.earned >= c.size {
		c.size, c.earned = min(c.size+bytes, c.limit), 0
	}
}

// lost counts a packet that did not, and reports whether that cut the window,
// which happens once a round trip.
func (c *congestion) lost(now mono.Time, bytes int, sentAt mono.Time, r *rtt) (cut bool) {
	c.inFlight -= bytes
	if sentAt <= c.cutAt {
		return false
	}
	tenths := 9
	if r.queueing() || c.size < c.threshold {
		tenths = 7
	}
	c.cutAt, c.uncut = now, c.size
	c.size = max(c.size*tenths/10, minWindow)
	c.threshold, c.earned = c.size, 0
	return true
}

// undo takes back the last cut, whose packet had only been overtaken.
func (c *congestion) undo() { c.size = max(c.size, c.uncut) }
