package udp

import (
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// A packet takes one of two links. The bypass is AF_XDP at each end that has it, and
// is best for small operations. A packet marked ToSocket stays with both kernels,
// whose segmentation offload (GSO) is best for long transfers.

const (
	// frameBurst is how many packets a session sends in one turn outside a GSO batch.
	frameBurst = 32
	// maxUnbatched is the most packets that go faster by AF_XDP than as a batch. Through the kernel it is one.
	maxUnbatched = 2
	// maxBatchPackets and maxBatchBytes are the kernel's limits for one send.
	maxBatchPackets, maxBatchBytes = 64, 65000

	// A bypass that delivered less than bypassDoubt ago is not tested again.
	bypassDoubt = 20 * time.Millisecond
	// maxBypassRetry is the longest wait between probes of a bypass that fails.
	maxBypassRetry = 2 * time.Second

	bypassUnanswered = "packets sent by AF_XDP have had no answer, though the kernel's have"
)

// link is what a session has learnt of its path.
type link struct {
	mtu mtuSearch

	// proven is the longest packet that the bypass is known to deliver, or zero.
	// provenAt dates the proof, and provenByXDP is whether that left by AF_XDP.
	proven      int
	provenAt    mono.Time
	provenByXDP bool
	// probes counts the probes of the bypass since then, and probeAt is when the next may go.
	doubted bool
	probes  int
	probeAt mono.Time

	// batchEnd is where the stream's last batch ended. Batches keep away until
	// batchAfter, for longer each time, from a path that drops them.
	batchEnd   uint64
	batchAfter mono.Time
	batchPause time.Duration

	// heardByXDP and heardByRing are how the peer's latest unmarked packet came, and peerFlags are its latest's.
	heardByXDP, heardByRing bool
	peerFlags               wire.Flags

	// device and local tell this path from another.
	device string
	local  netip.Addr
}

// startPath forgets all that was learnt of the path before.
func (s *session) startPath(now mono.Time) {
	s.link, s.rtt = link{mtu: mtuSearch{size: basePacket}}, rtt{}
	s.window.restart(now)
	s.flight.slack, s.flight.suspect = 0, span{}
	s.life.upkeepAt = now
	s.signal().keepalive = true
}

// notePath takes the answer to a keepalive, which shows if this end has moved.
func (s *session) notePath(now mono.Time, a *netio.Arrival) {
	if l := &s.link; l.local.IsValid() && (l.local != a.Local || l.device != s.path.Device) {
		s.startPath(now)
	}
	s.link.device, s.link.local = s.path.Device, a.Local
}

// hasLink is false while a strict session waits for AF_XDP.
func (s *session) hasLink() bool { return !s.t.strict || s.path.XDP || s.path.SameHost }

// smallLink is the link of small operations.
func (s *session) smallLink() netio.Via {
	if s.link.proven > 0 || s.t.strict || s.path.SameHost {
		return netio.Frame
	}
	return netio.Single
}

// packetSize is the largest packet that can go by via now.
func (s *session) packetSize(via netio.Via) int {
	size := min(s.link.mtu.size, s.path.MaxKernel)
	if via == netio.Frame {
		if size = min(size, s.path.MaxFrame); s.link.proven > 0 {
			size = min(size, s.link.proven)
		}
	}
	return max(size, floorPacket)
}

// chooseLink says how to send so many waiting bytes: in how many packets at most, of what size.
func (s *session) chooseLink(now mono.Time, waiting int) (via netio.Via, size, packets int) {
	via = s.smallLink()
	size = s.packetSize(via)
	unbatched := size - wire.DataSize - s.sealer.Overhead()
	if via == netio.Frame && s.path.XDP {
		unbatched *= maxUnbatched
	}
	switch {
	case waiting > unbatched && s.useBatches(now) || s.sharesBatch(now, via):
		size = s.packetSize(netio.Batch)
		return netio.Batch, size, min(maxBatchPackets, maxBatchBytes/size)
	case s.link.batchEnd > s.out.acked && !s.t.strict:
		// What follows a batch cannot be delivered before it, so it takes the same link.
		return netio.Single, s.packetSize(netio.Single), frameBurst
	}
	return via, size, frameBurst
}

// useBatches tells whether long transfers go as GSO batches. They beat AF_XDP wherever that copies.
func (s *session) useBatches(now mono.Time) bool {
	bypassOnly := s.t.strict || s.peer.Features&wire.NoGSO != 0
	return now >= s.link.batchAfter && (s.path.SameHost || !bypassOnly && !s.path.ZeroCopy)
}

// sharesBatch tells whether a packet for via had better join those of other sessions in a
// GSO batch. It does if many send at once, as the services of one process may.
func (s *session) sharesBatch(now mono.Time, via netio.Via) bool {
	return s.t.manyReady && now >= s.link.batchAfter && (via == netio.Single || s.useBatches(now))
}

func (s *session) flags(via netio.Via) wire.Flags {
	switch {
	case via == netio.Frame:
		return 0
	case s.link.bypassFails():
		return wire.ToSocket | wire.BypassFails
	}
	return wire.ToSocket
}

func (l *link) bypassFails() bool { return l.proven == 0 && l.probes > probeTries }

// doubtBypass has the bypass tested, as it may be what loses packets.
func (s *session) doubtBypass(now mono.Time) {
	if l := &s.link; !l.doubted && now.Sub(l.provenAt) > bypassDoubt {
		l.doubted, s.life.upkeepAt = true, now
	}
}

// probeLinks tests the path for larger packets and the bypass for any, and returns when to do so again.
func (s *session) probeLinks(now mono.Time) mono.Time {
	l := &s.link
	if !s.followsPath() || s.path.Reason == netio.NoLease && l.provenByXDP && !l.doubted {
		return mono.Never // The path is what it was, unless the next lease shows otherwise.
	}
	if size := l.mtu.nextProbe(now, min(s.path.MaxKernel, maxPacket)); size > 0 {
		// If the keepalive that follows it is answered first, it was lost.
		g := s.signal()
		g.socketProbe, g.keepalive, g.bySocket = size, true, true
	}
	size := max(min(l.mtu.size, s.path.MaxFrame), floorPacket)
	l.provenByXDP = l.provenByXDP && s.path.XDP
	if s.path.SameHost || l.proven == size && l.provenByXDP == s.path.XDP && !l.doubted {
		return mono.Never
	}
	// Nothing is learnt of a link while the peer is silent on both.
	if l.probeAt <= now && (l.probes == 0 || s.life.unansweredSince == 0) {
		if l.probes++; l.probes > probeTries {
			l.proven = 0
		}
		s.signal().bypassProbe = size
		l.probeAt = now.Add(min(s.probeTimeout()<<min(l.probes, 16), maxBypassRetry))
	}
	if l.probeAt <= now {
		return mono.Never // The peer's answer brings the next upkeep.
	}
	return l.probeAt
}

// probesAnswered takes the sizes that pongs echo. They are zero where there was none.
func (s *session) probesAnswered(now mono.Time, socket, bypass uint64) {
	l := &s.link
	if socket != 0 && socket == uint64(l.mtu.probing) {
		l.mtu.probeArrived()
	}
	if bypass != 0 && l.probes > 0 && bypass <= uint64(l.mtu.size) {
		l.proven, l.provenAt, l.provenByXDP = int(bypass), now, s.path.XDP
		l.doubted, l.probes, l.probeAt = false, 0, 0
	}
}

// noteLostSize takes the largest of some packets that were lost together.
func (s *session) noteLostSize(now mono.Time, p *sentPacket) {
	l, size := &s.link, int(p.size)
	if p.via == netio.Batch {
		size = max(size, floorPacket+1) // However short its packets, a batch may be what does not pass.
	}
	if !l.mtu.dataLost(now, size, p.at) {
		if p.via == netio.Frame && l.mtu.lostRounds > 1 {
			s.doubtBypass(now)
		}
		return
	}
	if s.life.upkeepAt = now; p.via == netio.Batch {
		// It may be batches, not their packets' size, that the path drops.
		if now.Sub(l.batchAfter) > time.Minute {
			l.batchPause = 0
		}
		l.batchPause = min(max(2*l.batchPause, 250*time.Millisecond), time.Minute)
		l.batchAfter = now.Add(l.batchPause)
	}
}
