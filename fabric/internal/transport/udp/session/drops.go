package session

// Drop is a reason to discard a packet.
type Drop uint8

// The reasons.
const (
	DropForeign Drop = iota
	DropVersion
	DropChecksum
	DropAuth
	DropMalformed
	DropUnknownSession
	DropDuplicate
	DropNoRoom
	DropPaused
	DropHandshake
	DropUnleased
	drops
)

var dropNames = [drops]string{
	DropForeign:        "not_xfab",
	DropVersion:        "unknown_version",
	DropChecksum:       "bad_checksum",
	DropAuth:           "bad_tag",
	DropMalformed:      "malformed",
	DropUnknownSession: "unknown_session",
	DropDuplicate:      "duplicate",
	DropNoRoom:         "no_room",
	DropPaused:         "after_pause",
	DropHandshake:      "stray_handshake",
	DropUnleased:       "no_lease",
}

// Drops counts discarded packets by reason.
type Drops [drops]uint64

// AddTo adds the counts that are not zero to a map, by name.
func (d *Drops) AddTo(into map[string]uint64) {
	for reason, n := range d {
		if n > 0 {
			into[dropNames[reason]] += n
		}
	}
}
