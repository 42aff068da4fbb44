package udp

import "time"

const (
	// ackDelay is how long an acknowledgement waits for a reply to ride on.
	ackDelay = 100 * time.Microsecond
	// minProbeTimeout covers ackDelay and a sleeping peer's waking.
	minProbeTimeout = 250 * time.Microsecond
	// unknownRTT stands in until the first measurement.
	unknownRTT = 10 * time.Millisecond
)

// rtt estimates a path's round-trip time, after RFC 9002.
type rtt struct {
	latest, least, smoothed, deviation time.Duration
}

// sample takes a round trip. One that spans a pause
// of either process is cut short, or the next loss would outlast the timeout.
func (r *rtt) sample(took, timeout time.Duration) {
	took = max(took, 1)
	if r.least == 0 {
		took = min(took, timeout/8)
		*r = rtt{took, took, took, took / 2}
		return
	}
	r.least = min(r.least, took)
	most := r.least + timeout/32
	r.latest = min(took, most)
	r.deviation = min(r.deviation+((r.smoothed-r.latest).Abs()-r.deviation)/4, most/4)
	r.smoothed = min(r.smoothed+(r.latest-r.smoothed)/8, most)
}

// probeTimeout is how long to wait for an acknowledgement before asking.
func (r *rtt) probeTimeout() time.Duration {
	if r.least == 0 {
		return unknownRTT
	}
	return r.smoothed + 4*r.deviation + minProbeTimeout
}

// probeTimeout adds the time that an end with many peers needs to get round to
// each. When they all send at once, their probes would only lengthen its queue.
func (s *session) probeTimeout() time.Duration {
	const most = 100 * time.Millisecond
	return s.rtt.probeTimeout() + min(max(s.t.idleInterval(), s.life.peerInterval)/8, most)
}

// queueing tells whether packets are waiting in a queue along the path.
func (r *rtt) queueing() bool { return r.latest > r.least+r.least/4+200*time.Microsecond }
