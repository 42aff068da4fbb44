package udp

import (
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// signals are the pings and pongs that wait for the session's next turn. All go
// through the kernel's socket, but for the probe of the bypass, and for a first tail
// probe and its answer, which take the link of the data.
type signals struct {
	pending, keepalive, bySocket bool
	// socketProbe and bypassProbe are sizes.
	socketProbe, bypassProbe int
	pongs                    [wire.PingKinds]uint64
}

func (s *session) signal() *signals {
	s.signals.pending = true
	s.schedule()
	return &s.signals
}

// sendSignals sends what rode on no data, and reports whether the link took it all.
func (s *session) sendSignals(now mono.Time) bool {
	g := &s.signals
	if !s.sendProbe(now, netio.Frame, wire.BypassProbe, &g.bypassProbe) ||
		!s.sendProbe(now, netio.Single, wire.SocketProbe, &g.socketProbe) {
		return false
	}
	via, pongs, kind := s.smallLink(), g.pongs != [wire.PingKinds]uint64{}, s.keepaliveKind()
	if g.bySocket || g.keepalive && (kind == wire.Keepalive || s.probesBySocket(now)) {
		via = netio.Single
	} else if !g.keepalive && !pongs && s.ackAt > now && s.abort == 0 {
		g.pending = false
		return true
	}
	// The kernel shows how a keepalive leaves, which costs more than idle peers are worth.
	b, copied := s.t.scratch[:], g.keepalive && via == netio.Single && s.followsPath()
	if !copied {
		if repeated := g.keepalive && s.life.unansweredSince < now.Add(-s.probeTimeout()/2); !repeated && s.sharesBatch(now, via) {
			via = netio.Batch
		}
		if b = s.route.Buffer(via, floorPacket); b == nil {
			return false
		}
	}
	var options *wire.Options
	if g.keepalive || pongs || s.in.hasNews || s.abort != 0 {
		options = s.ackOptions()
		options.Pongs, options.Abort = g.pongs, uint64(s.abort)
		options.KeepaliveMillis = uint64(s.t.idleInterval() / time.Millisecond)
	}
	if g.keepalive {
		options.Pings[kind] = s.life.pinged(now, copied)
	}
	if packet := s.emptyPacket(now, via, b, options, 0); copied {
		s.route.Keepalive(now, packet)
	} else {
		s.route.Commit(len(packet))
	}
	*g = signals{}
	s.sent(now, via)
	return true
}

// sendProbe sends a ping padded to *size bytes, if that is not zero, and clears it.
func (s *session) sendProbe(now mono.Time, via netio.Via, kind wire.PingKind, size *int) bool {
	if *size == 0 {
		return true
	}
	b := s.route.Buffer(via, *size)
	if b == nil {
		return false
	}
	var options wire.Options
	options.Pings[kind] = uint64(*size)
	s.route.Commit(len(s.emptyPacket(now, via, b, &options, *size)))
	*size = 0
	s.next++ // It may well be lost, so it counts as no acknowledgement.
	s.countSent(via, 1)
	return true
}

// emptyPacket builds a packet without data in b. options may be nil, and size zero.
func (s *session) emptyPacket(now mono.Time, via netio.Via, b []byte, options *wire.Options, size int) []byte {
	f, flags, packet := s.fields(now), s.flags(via), b[:wire.DataSize]
	if f.Backlog = s.backlog(s.waiting(), s.packetSize(s.smallLink())); f.Backlog == 0 {
		s.asked = false
	}
	if options != nil {
		packet, flags = options.Append(packet), flags|wire.HasOptions
	}
	if size > 0 {
		packet = wire.Pad(packet, size-s.sealer.Overhead())
	}
	wire.PutData((*[wire.DataSize]byte)(b), flags, s.id.Other(), s.next, f)
	return s.sealer.Seal(packet, s.next)
}

// receiveSignals acts on the options of a packet, but for its ranges and its skip.
func (s *session) receiveSignals(now mono.Time, h wire.Header, o *wire.Options, a *netio.Arrival) {
	if o.Abort != 0 {
		s.aborted(wire.AbortReason(min(o.Abort, 255)))
	}
	if s.state >= ending {
		return
	}
	if f := &s.flight; o.Duplicate != 0 && f.suspect.end != 0 && uint32(o.Duplicate-1) == uint32(f.suspect.start) {
		s.undoLoss()
	}
	marked := h.Flags&wire.ToSocket != 0
	for i, value := range o.Pings {
		if kind := wire.PingKind(i); value != 0 && (!a.XDP || kind == wire.TailProbe || kind == wire.BypassProbe) {
			g := s.signal()
			g.pongs[kind], g.bySocket = value, g.bySocket || marked || kind != wire.TailProbe
		}
	}
	if o.Pings[wire.TailProbe] != 0 && marked {
		s.doubtBypass(now) // The peer misses our acknowledgements.
	}
	if !marked {
		s.keepaliveAnswered(now, wire.TailProbe, o.Pongs[wire.TailProbe], nil)
		return
	}
	if o.Pings[wire.Keepalive] != 0 || o.Pongs[wire.Keepalive] != 0 {
		s.life.peerInterval = time.Duration(min(o.KeepaliveMillis, 1<<32)) * time.Millisecond
	}
	if o.Pongs == [wire.PingKinds]uint64{} {
		return
	}
	s.challengeAnswered(now, o.Pongs[wire.PathChallenge], a)
	s.probesAnswered(now, o.Pongs[wire.SocketProbe], o.Pongs[wire.BypassProbe])
	s.keepaliveAnswered(now, wire.Keepalive, o.Pongs[wire.Keepalive], a)
	s.keepaliveAnswered(now, wire.TailProbe, o.Pongs[wire.TailProbe], a)
	s.life.upkeepAt = now
}
