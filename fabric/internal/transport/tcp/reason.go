package tcp

import (
	"fmt"
	"syscall"
)

// reason is why a session lacks a subflow.
type reason struct {
	kind  reasonKind
	errno syscall.Errno
	// theirs says that the peer found it.
	theirs bool
}

// The values of reasonKind are on the wire.
type reasonKind uint8

const (
	noReason reasonKind = iota
	idle
	unknownSubflow
	paused
	wasReset
	declined
	// The rest are worth a line in the log.
	cannotListen
	cannotConnect
	tooMany
	stalled
	corrupt
	unprotected
)

func (r reason) String() string {
	side := "this side"
	if r.theirs {
		side = "the peer"
	}
	switch r.kind {
	case declined:
		return side + " declines TCP"
	case cannotListen:
		return fmt.Sprintf("%s cannot listen for TCP: %v", side, r.errno)
	case cannotConnect:
		return fmt.Sprintf("%s cannot connect by TCP (%v): fix the listener's port with the option tcp_listen, and have firewalls pass it", side, r.errno)
	case tooMany:
		return side + " has reached its limit of TCP connections"
	case stalled:
		return "its TCP connection stalled"
	case corrupt:
		return "bytes were damaged in its TCP connection"
	case unprotected:
		return side + " wraps UDP but not TCP, by IPsec or a tunnel: have that cover TCP too, or set a Secret"
	case paused:
		return side + " was paused, and closed its TCP connection"
	}
	return "its TCP connection was reset"
}
