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
	receiveXDP := s.peerFlags&wire.PrefersFast != 0 && s.heardByXDP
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
	if trouble := s.laneTrouble(); trouble != "" {
		why = append(why, trouble)
	} else if sendXDP && !receiveXDP {
		why = append(why, "the peer's packets reach this side through the kernel: on a queue that another process owns, or because its fast lane is blocked")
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
	case !s.lanes[wire.FastLane].usable && s.path.XDP:
		return "packets sent by AF_XDP have had no answer, though the kernel's have: this host's NAT, tunnel or policy rules may be needed to reach the peer"
	case !s.lanes[wire.KernelLane].usable:
		return "packets through the kernel's socket have had no answer, so long transfers take the fast lane: a host's firewall may drop the UDP port"
	}
	return ""
}
