package session

import "time"

const (
	// ackDelay is how long an acknowledgement waits for a reply to ride on.
	ackDelay = 100 * time.Microsecond
	// minPatience covers ackDelay and a sleeping peer's waking.
	minPatience = 250 * time.Microsecond
	// unknownRTT stands in until the first measurement.
	unknownRTT = 10 * time.Millisecond
)

// rtt estimates a lane's round-trip time, after RFC 9002.
type rtt struct {
	latest, least, smoothed, deviation time.Duration
}

// sample takes a round trip, of which the peer spent held on purpose. One that spans
// a pause of either process is cut short, or the next loss would outlast the timeout.
func (r *rtt) sample(took, held, timeout time.Duration) {
	took = max(took, 1)
	if r.least == 0 {
		took = max(min(max(took-held, took/8), timeout/8), 1)
		*r = rtt{took, took, took, took / 2}
		return
	}
	r.least = min(r.least, took)
	most := r.least + timeout/32
	r.latest = min(max(took-held, r.least), most)
	r.deviation = min(r.deviation+((r.smoothed-r.latest).Abs()-r.deviation)/4, most/4)
	r.smoothed = min(r.smoothed+(r.latest-r.smoothed)/8, most)
}

// patience is how long to wait for an acknowledgement before asking.
func (r *rtt) patience() time.Duration {
	if r.least == 0 {
		return unknownRTT
	}
	return r.smoothed + 4*r.deviation + minPatience
}

// queueing tells whether packets are waiting in a queue along the path.
func (r *rtt) queueing() bool { return r.latest > r.least+r.least/4+200*time.Microsecond }
