package session

import (
	"strings"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// Describe reports the path and counters.
func (s *Session) Describe(now mono.Time) transport.ConnInfo {
	info := transport.ConnInfo{Remote: s.remote, Device: s.path.Device, Traffic: s.traffic}
	if s.life.heardAt == 0 {
		return info
	}
	sendXDP := s.small.id == wire.FastLane && s.path.XDP
	receiveXDP := s.peerFlags&wire.PrefersFast != 0 && s.heardByXDP && s.path.Receives
	info.Send, info.Receive = linkName(sendXDP), linkName(receiveXDP)
	info.Bulk = linkName(sendXDP && !s.useTrains(now))
	info.RTT, info.Silence = s.small.rtt.smoothed, now.Sub(s.life.heardAt)
	info.MTU = s.packetSize(s.small) + 48
	if s.remote.Addr().Is4() {
		info.MTU -= 20
	}

	var why []string
	if !s.path.XDP && s.path.Why != "" {
		why = append(why, s.path.Why)
	}
	switch inbound := s.path.Inbound.Why; {
	case s.laneTrouble() != "":
		why = append(why, s.laneTrouble())
	case s.path.XDP && !sendXDP:
		why = append(why, "the first packet sent by AF_XDP has not been answered yet")
	case !sendXDP || receiveXDP:
	case inbound != "":
		why = append(why, "the peer's packets come through the kernel: "+inbound)
	case s.peerFlags&wire.PrefersFast == 0:
		why = append(why, "the peer marks its packets for the kernel until its others are answered")
	default:
		why = append(why, "no packet of the peer has come by AF_XDP yet")
	}
	if now < s.trains.after {
		why = append(why, "trains of packets were being lost, so long transfers go packet by packet for now")
	}
	if s.call.paused {
		why = append(why, "direct requests had no answer, so the peer's process serves reads and atomics for now: its device may not deliver XDP_TX")
	}
	info.Why = strings.Join(why, "; ")
	return info
}

func linkName(xdp bool) string {
	if xdp {
		return "xdp"
	}
	return "udp"
}

// laneTrouble says which lane does not deliver, if one does not.
func (s *Session) laneTrouble() string {
	switch {
	case s.lanes[wire.FastLane].silent() && s.path.XDP:
		return "packets sent by AF_XDP have had no answer, though the kernel's have"
	case s.lanes[wire.KernelLane].silent():
		return "packets through the kernel's socket have had no answer: a firewall may drop them"
	}
	return ""
}
