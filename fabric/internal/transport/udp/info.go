package udp

import (
	"strings"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
)

func (s *session) countSent(via netio.Via, packets uint64) {
	if via == netio.Frame && s.path.XDP {
		s.traffic.SentXDP += packets
		s.t.traffic.SentXDP += packets
	} else {
		s.traffic.SentKernel += packets
		s.t.traffic.SentKernel += packets
	}
}

func (s *session) countRetransmit() {
	s.traffic.Retransmits++
	s.t.traffic.Retransmits++
}

func (s *session) countReceived(h wire.Header, a *netio.Arrival) {
	if s.link.peerFlags = h.Flags; h.Flags&wire.ToSocket == 0 {
		s.link.heardByXDP, s.link.heardByRing = a.XDP, a.Ring
	}
	switch {
	case a.Ring:
		s.traffic.ReceivedRing++
		s.t.traffic.ReceivedRing++
	case a.XDP:
		s.traffic.ReceivedXDP++
		s.t.traffic.ReceivedXDP++
	default:
		s.traffic.ReceivedKernel++
		s.t.traffic.ReceivedKernel++
	}
}

// Info implements transport.Conn.
func (s *session) Info() transport.ConnInfo {
	now, l, path := s.t.now(), &s.link, s.path
	info := transport.ConnInfo{Remote: s.remote, Device: path.Device, Traffic: s.traffic}
	if s.life.heardAt == 0 {
		return info
	}
	peerAvoids := l.peerFlags&wire.BypassFails != 0
	sendXDP := path.XDP && s.smallLink() == netio.Frame
	receiveXDP := path.Receives && !peerAvoids && (l.heardByXDP || !path.Inbound.Partial())
	info.Send, info.Receive, info.Bulk = linkName(sendXDP), linkName(receiveXDP), linkName(sendXDP && !s.useBatches(now))
	if receiveXDP && (path.RingOnly || l.heardByRing && path.Inbound.Reason == netio.ByRing) {
		info.Receive = "ring"
	}
	info.RTT, info.Silence = s.rtt.smoothed, now.Sub(s.life.heardAt)
	if info.MTU = s.packetSize(s.smallLink()) + 48; s.remote.Addr().Is4() {
		info.MTU -= 20
	}
	if s.t.protocol == "TCP" {
		info.Send, info.Receive, info.Bulk, info.MTU, info.Why = "tcp", "tcp", "tcp", 0, path.Why
		return info
	}

	var why []string
	switch {
	case path.Reason == netio.NoLease && !s.followsPath():
		info.Idle = true
		why = append(why, "the peer is one of many that are idle, and gets AF_XDP back with its next traffic")
	case !path.XDP && path.Why != "":
		why = append(why, path.Why)
	case path.XDP && l.bypassFails():
		why = append(why, bypassUnanswered)
	case path.XDP && !sendXDP:
		why = append(why, "the first packet sent by AF_XDP has not been answered yet")
	case sendXDP && peerAvoids:
		why = append(why, "the peer marks its packets for the kernel, since its others have had no answer")
	case sendXDP && info.Receive == "ring":
		why = append(why, path.Inbound.Why)
	}
	if !receiveXDP && !peerAvoids && path.Inbound.Why != path.Why && (sendXDP || path.Reason == netio.NoQueue) {
		why = append(why, "the peer's packets come through the kernel: "+path.Inbound.Why)
	}
	if now < l.batchAfter {
		why = append(why, "GSO batches were being lost, so long transfers go packet by packet for now")
	}
	if now < s.call.resumeAt {
		why = append(why, "direct requests had no answer, so the peer's process serves reads and atomics for now: its device may not deliver XDP_TX")
	}
	if s.note.why != "" && (s.note.always || len(why) > 0) {
		why = append(why, s.note.why)
	}
	info.Why = strings.Join(why, "; ")
	return info
}

// note is what Explain was given.
type note struct {
	why    string
	always bool
}

// Explain, Locality and Redirect implement transport.Movable.
func (s *session) Explain(why string, always bool) { s.note = note{why, always} }
func (s *session) Locality() transport.Locality    { return s.peer.Locality }
func (s *session) Redirect(ev transport.Events)    { s.events = ev }

func linkName(xdp bool) string {
	if xdp {
		return "xdp"
	}
	return "udp"
}
