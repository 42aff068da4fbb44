package transport

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/xfab-io/xfab/internal/region"
)

// The kinds of failure. Package fabric exports and documents them.
var (
	ErrRefused     = errors.New("connection refused")
	ErrRejected    = errors.New("connection rejected")
	ErrUnreachable = errors.New("peer unreachable")
	ErrAuth        = errors.New("authentication failed")
	ErrPeerLost    = errors.New("peer lost")
	ErrPeerClosed  = errors.New("peer closed the connection")
	ErrClosed      = errors.New("closed")
	ErrUnsupported = errors.New("not supported")
	ErrLimit       = errors.New("limit reached")
	ErrInvalid     = errors.New("invalid argument")
)

// Loss is a kind of ErrPeerLost. Its value names the cause in the endpoint's counts.
type Loss string //nolint:errname // like Fault

// The causes of a lost peer.
//
//nolint:errname // they read as causes
const (
	LostSilent   Loss = "silent"   // it did not answer in time
	LostGone     Loss = "gone"     // its process has ended or restarted
	LostCut      Loss = "cut"      // it gave this side up
	LostProtocol Loss = "protocol" // it broke the protocol
	LostLink     Loss = "link"     // any other: the device or the link failed
)

func (Loss) Error() string { return ErrPeerLost.Error() }
func (Loss) Unwrap() error { return ErrPeerLost }

// Fault is a failure in words.
type Fault struct { //nolint:errname // it is named in every back end, where short reads better
	// Kind is what errors.Is finds.
	Kind error
	// Cause says what happened, and stands alone: "nothing listens at 10.0.0.2:7640".
	Cause string
	// Remedy says what to do about it, or is empty.
	Remedy string
}

// Faultf returns a Fault with a formatted cause.
func Faultf(kind error, format string, args ...any) *Fault {
	return &Fault{Kind: kind, Cause: fmt.Sprintf(format, args...)}
}

// Try sets the remedy and returns f.
func (f *Fault) Try(format string, args ...any) *Fault {
	f.Remedy = fmt.Sprintf(format, args...)
	return f
}

func (f *Fault) Error() string {
	if f.Remedy == "" {
		return f.Cause
	}
	return f.Cause + "; " + f.Remedy
}

func (f *Fault) Unwrap() error { return f.Kind }

var verdictFaults = [...]error{
	region.BadKey:     &Fault{region.ErrBadKey, "the peer has no open region with this key", "ask the peer for a new key"},
	region.Denied:     &Fault{region.ErrDenied, "the region does not grant this access", "register it with the right that the operation needs"},
	region.OutOfRange: &Fault{region.ErrRange, "the range lies outside the region", "keep offset plus length within the key's Len"},
	region.Misaligned: &Fault{region.ErrRange, "the atomic's offset is not a multiple of 8", ""},
	region.Faulted:    &Fault{region.ErrDenied, "the region's memory faulted at the peer", "its owner must keep it " + mapped},
}

const mapped = "mapped, with the protection that the access needs, and within its file"

// ErrBuffer is the error of an operation whose own buffer faulted.
var ErrBuffer = Faultf(ErrInvalid, "the buffer's memory faulted").Try("keep it " + mapped)

// VerdictError turns a target's verdict into an operation's error, nil for OK.
func VerdictError(v region.Verdict) error {
	if int(v) < len(verdictFaults) {
		return verdictFaults[v]
	}
	return Faultf(ErrUnsupported, "the peer refused the access for a reason newer than this version of xfab (code %d)", v)
}

// SystemFault explains the failure of a system call that seldom fails.
func SystemFault(action string, err error) error {
	fault := Faultf(err, "cannot %s: %v", action, err)
	switch {
	case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE):
		fault.Kind = errors.Join(ErrLimit, err)
		return fault.Try("close some files, or raise the limit (ulimit -n)")
	case errors.Is(err, syscall.EAFNOSUPPORT), errors.Is(err, syscall.EPERM), errors.Is(err, syscall.EACCES):
		return fault.Try("the kernel and any sandbox must allow AF_INET, AF_INET6 and AF_NETLINK sockets")
	}
	return fault
}

// A RejectionError is an ErrRejected that keeps the reason which the listener's Admit gave.
type RejectionError struct{ Reason string }

func (e RejectionError) Error() string { return "rejected by the listener: " + e.Reason }
func (e RejectionError) Unwrap() error { return ErrRejected }
