package fabric

import (
	"errors"
	"strings"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// The kinds of failure. Test for them with errors.Is, which also finds the
// errors of package rma and those of a context.
var (
	// ErrRefused means that the host answered, but nothing listens at that port or service.
	ErrRefused = transport.ErrRefused
	// ErrRejected means that the listener's Admit said no. The error holds its reason.
	ErrRejected = transport.ErrRejected
	// ErrUnreachable means that the name did not resolve, or nothing answered.
	ErrUnreachable = transport.ErrUnreachable
	// ErrAuth means that the two sides do not have the same Secret.
	ErrAuth = transport.ErrAuth
	// ErrPeerLost means that the peer died, restarted, fell silent or was cut off.
	ErrPeerLost = transport.ErrPeerLost
	// ErrPeerClosed means that the other side closed the connection.
	ErrPeerClosed = transport.ErrPeerClosed
	// ErrClosed means that this side closed the endpoint, peer or queue.
	ErrClosed = transport.ErrClosed
	// ErrTruncated means that a message was longer than the receive buffer.
	ErrTruncated = engine.ErrTruncated
	// ErrUnsupported means that this build, host or back end cannot do it.
	ErrUnsupported = transport.ErrUnsupported
	// ErrLimit means that one of the Limits, here or at the peer, would be passed.
	ErrLimit = transport.ErrLimit
	// ErrInvalid means an argument that can never work, such as a nil Peer.
	ErrInvalid = transport.ErrInvalid
	// ErrInDoubt accompanies another error when the failed operation may have
	// taken effect, in whole or in part.
	ErrInDoubt = errors.New("the operation may have taken effect")
)

// OpError is the type of every error that this package returns.
type OpError struct {
	// Op is what failed: "open", "connect", "close" or an OpKind's name, for example.
	Op string
	// Addr is the peer's address, for Connect as it was passed. It may be empty.
	Addr string
	// Device is the interface or device that leads to the peer, if known.
	Device string
	// Err is the cause. Its text ends with the remedy where one is known.
	Err error
	// InDoubt is whether the operation may have taken effect.
	InDoubt bool
}

// Error returns one line, such as
//
//	xfab: connect 10.0.0.2 on eth0: nothing listens at 10.0.0.2:7640; start the server
func (e *OpError) Error() string {
	var b strings.Builder
	b.WriteString("xfab: " + e.Op)
	if e.Addr != "" {
		b.WriteString(" " + e.Addr)
	}
	if e.Device != "" {
		b.WriteString(" on " + e.Device)
	}
	if e.Err != nil {
		b.WriteString(": " + e.Err.Error())
	}
	if e.InDoubt {
		b.WriteString(" (it may have taken effect)")
	}
	return b.String()
}

// Unwrap returns the cause.
func (e *OpError) Unwrap() error { return e.Err }

// Is makes errors.Is find ErrInDoubt.
func (e *OpError) Is(target error) bool { return e.InDoubt && target == ErrInDoubt }

// waitedFor explains a context's error.
func waitedFor(cause error, what string) error {
	return transport.Faultf(cause, "%v while waiting for %s", cause, what)
}

// ErrMessagesOnly is no failure. An Admit that returns it accepts the dialer, with
// the reply, for messages alone: that peer's accesses fail whatever key it holds.
var ErrMessagesOnly = engine.ErrMessagesOnly

// RejectReason returns the text of the error with which a listener's Admit
// refused a Connect, and whether err is such a refusal. Unprintable bytes are escaped.
func RejectReason(err error) (reason string, ok bool) {
	rejection, ok := errors.AsType[transport.RejectionError](err)
	return rejection.Reason, ok
}
