package udp

// drop is a reason to discard a packet.
type drop uint8

const (
	dropForeign drop = iota
	dropVersion
	dropChecksum
	dropAuth
	dropMalformed
	dropUnknownSession
	dropDuplicate
	dropNoRoom
	dropPaused
	dropHandshake
	dropUnleased
	dropReasons
)

var dropNames = [dropReasons]string{
	dropForeign:        "not_xfab",
	dropVersion:        "unknown_version",
	dropChecksum:       "bad_checksum",
	dropAuth:           "bad_tag",
	dropMalformed:      "malformed",
	dropUnknownSession: "unknown_session",
	dropDuplicate:      "duplicate",
	dropNoRoom:         "no_room",
	dropPaused:         "after_pause",
	dropHandshake:      "stray_handshake",
	dropUnleased:       "no_lease",
}

// dropCounts counts discarded packets by reason.
type dropCounts [dropReasons]uint64

// addTo adds the counts that are not zero to a map, by name.
func (d *dropCounts) addTo(into map[string]uint64) {
	for reason, n := range d {
		if n > 0 {
			into[dropNames[reason]] += n
		}
	}
}
