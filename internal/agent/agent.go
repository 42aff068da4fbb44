// Package agent lets processes without privileges use AF_XDP.
//
// An agent holds the XDP program on one interface and is never on the data
// path. A client proves that a port is its own by passing the bound UDP socket,
// and gets bound AF_XDP sockets in return. They are its own for as long as its
// connection to the agent lasts.
package agent

import "errors"

// The kinds of refusal. An error's own text gives the cause and the remedy.
var (
	// ErrNoAgent means that no agent serves the interface.
	ErrNoAgent = errors.New("no agent")
	// ErrBusy means that the queues, or the interface, belong to someone else.
	ErrBusy = errors.New("busy")
	// ErrDenied means a missing privilege or membership, or a spent quota.
	ErrDenied = errors.New("denied")
	// ErrUnsupported means that the kernel or the device cannot do it.
	ErrUnsupported = errors.New("unsupported")
)
