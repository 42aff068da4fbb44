package session

import (
	"time"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// lane is one sequence of packet numbers in each direction. Small packets
// overtake trains, and a firewall may pass one link and not the other, so each
// lane measures, detects loss and proves itself alone.
type lane struct {
	id             wire.Lane
	sealer, opener *wire.Guard
	seen           seen

	// next is the next packet's number, and sent the latest packets, from the
	// oldest that is outstanding.
	next uint64
	sent container.Queue[sentPacket]
	// outstanding counts the packets that await an acknowledgement.
	outstanding int
	// acked follows the largest number acknowledged.
	acked  uint64
	sentAt mono.Time

	rtt     rtt
	reorder reordering
	mtu     mtuSearch

	// lossAt is when an overtaken packet will count as lost, or zero.
	lossAt mono.Time
	// waitingSince is when the lane last made progress or began to wait for it,
	// and probeAt when it next asks.
	waitingSince, probeAt mono.Time
	// usable is whether the lane is known to deliver.
	usable bool
	// outrun counts the probes during which only the other lane was answered.
	outrun int
	// answered is set by each acknowledgement, for the other lane's outrun.
	answered bool

	// ping and answer ask for a packet on this very lane, with and without a ping.
	ping, answer bool
}

// sentPacket is what is kept of a packet until its fate is known.
type sentPacket struct {
	piece piece
	at    mono.Time
	// size is zero if no acknowledgement is awaited, or no longer.
	size  uint16
	probe bool
}

func newLane(id wire.Lane) lane { return lane{id: id, mtu: newMTUSearch()} }

// oldest is the number of the first packet in sent.
func (l *lane) oldest() uint64 { return l.next - uint64(l.sent.Len()) }

func (l *lane) restless() bool { return l.ping || l.answer || l.mtu.unsettled }

// silent is whether the lane has been found not to deliver, and is not merely untried.
func (l *lane) silent() bool { return !l.usable && l.sentAt.Sub(l.waitingSince) >= laneSilence }

// via is the link of the lane's single packets.
func (l *lane) via() netio.Via {
	if l.id == wire.FastLane {
		return netio.Frame
	}
	return netio.Single
}

// due is when the lane's timer is next needed.
func (l *lane) due() mono.Time {
	switch {
	case l.outstanding == 0:
		return mono.Never
	case l.lossAt != 0:
		return min(l.lossAt, l.probeAt)
	}
	return l.probeAt
}

func (s *Session) other(l *lane) *lane { return &s.lanes[l.id^1] }

// chooseLane puts small operations on the fast lane if it delivers.
func (s *Session) chooseLane() {
	s.small = &s.lanes[wire.FastLane]
	if !s.small.usable && !s.host.Strict {
		s.small = &s.lanes[wire.KernelLane]
	}
}

const (
	// laneSilence is how long a lane may go unanswered before the other is tried.
	laneSilence = 50 * time.Millisecond
	// maxOutrun is how many probes the other lane must win to retire this one.
	maxOutrun = 3
	// maxLaneRetry is the longest wait between pings on a lane that is not usable.
	maxLaneRetry = 2 * time.Second
)

// probe acts on a lane whose acknowledgement is overdue. A ping costs little if
// the peer was only slow, and otherwise its answer shows what was lost.
func (s *Session) probe(now mono.Time, l *lane) {
	silence, other := now.Sub(l.waitingSince), s.other(l)
	l.ping = true
	if !l.usable && l != s.small {
		s.writeOff(now, l)
		l.probeAt = s.host.nextProbe(now, min(max(l.rtt.patience(), silence), maxLaneRetry))
		return
	}
	l.probeAt = s.host.nextProbe(now, max(l.rtt.patience(), min(silence/2, s.host.PeerTimeout/50)))
	if other.answered {
		l.outrun++
	}
	other.answered = false
	if silence < max(min(laneSilence, s.host.PeerTimeout/8), 3*l.rtt.patience()) {
		return
	}
	other.ping = true
	if l.outrun >= maxOutrun && l.usable && other.usable {
		s.retire(now, l)
	}
}

// probeGap is the share of time that each probe of an endpoint takes up.
const probeGap = 250 * time.Microsecond

// nextProbe returns when a lane that has just probed may do so again, after
// wait at the soonest. The lanes of an endpoint take turns: when a peer with a
// thousand sessions stalls, their probes would otherwise keep it from catching up.
func (h *Host) nextProbe(now mono.Time, wait time.Duration) mono.Time {
	const burst = 32
	h.probeTurn = min(max(h.probeTurn, now.Add(-burst*probeGap)).Add(probeGap), now.Add(h.PeerTimeout/8))
	return max(now.Add(wait), h.probeTurn)
}

// retire leaves a lane that has stopped delivering. Pings go on, and the first
// that is answered brings it back.
func (s *Session) retire(now mono.Time, l *lane) {
	l.usable = false
	s.writeOff(now, l)
	s.chooseLane()
	s.host.Logger.Warn("xfab: a lane stopped delivering", "peer", s.remote, "why", s.laneTrouble())
}

const (
	// minTrain is the number of packets from which a train beats single packets.
	minTrain = 3
	// maxTrainPackets and maxTrainBytes are the kernel's limits for one send.
	maxTrainPackets = 64
	maxTrainBytes   = 65000
)

// trainPolicy keeps trains away, for longer each time, from a path that drops them.
type trainPolicy struct {
	after mono.Time
	pause time.Duration
}

func (t *trainPolicy) suspend(now mono.Time) {
	if now.Sub(t.after) > time.Minute {
		t.pause = 0
	}
	t.pause = min(max(2*t.pause, 250*time.Millisecond), time.Minute)
	t.after = now.Add(t.pause)
}

// useTrains tells whether long transfers go as trains on the kernel lane. They
// beat AF_XDP wherever that copies.
func (s *Session) useTrains(now mono.Time) bool {
	if !s.lanes[wire.KernelLane].usable || now < s.trains.after {
		return false
	}
	fastOnly := s.host.Strict || s.peer.Features&wire.FastOnly != 0
	return s.path.SameHost || !fastOnly && (!s.path.XDP || !s.path.ZeroCopy)
}
