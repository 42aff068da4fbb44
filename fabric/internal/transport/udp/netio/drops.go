package netio

// A drop is a reason to discard a packet.
type drop uint8

const (
	kept drop = iota
	dropMalformed
	dropNotOurs
	dropTooLong
	dropQueueFull
	dropNoRoute
	dropFirewall
	dropSendFailed
	dropSocketFull
	dropRingFull
	dropReasons
)

var dropNames = [dropReasons]string{
	dropMalformed:  "frame_malformed",
	dropNotOurs:    "frame_not_ours",
	dropTooLong:    "send_too_long",
	dropQueueFull:  "send_queue_full",
	dropNoRoute:    "send_no_route",
	dropFirewall:   "send_firewall",
	dropSendFailed: "send_failed",
	dropSocketFull: "socket_full",
	dropRingFull:   "ring_full",
}

type dropCounts [dropReasons]uint64

func (c *dropCounts) addTo(into map[string]uint64) {
	for reason := kept + 1; reason < dropReasons; reason++ {
		if c[reason] > 0 {
			into[dropNames[reason]] += c[reason]
		}
	}
}
