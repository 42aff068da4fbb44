package rpc

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/xfab-io/xfab/fabric"
)

// ErrNotRun accompanies the error of a call whose handler has not run and never
// will, so that it is safe to make again.
var ErrNotRun = errors.New("the call was not run")

// HandlerError is the error of a call whose handler ran and failed: it returned an
// error, panicked, or made a reply of more than MaxSize.
type HandlerError struct {
	// Text is that of the handler's error, up to 16 KiB.
	Text string
}

// Error quotes Text, since it comes from the peer.
func (e *HandlerError) Error() string { return "the handler failed: " + strconv.Quote(e.Text) }

// explained gives one of fabric's kinds of error a text of its own.
type explained struct {
	kind error
	text string
}

func (e explained) Error() string { return e.text }
func (e explained) Unwrap() error { return e.kind }

var (
	errTooLong    = explained{fabric.ErrLimit, fmt.Sprintf("a request or reply has at most %d MiB; pass a key to more", MaxSize>>20)}
	errLongMethod = explained{fabric.ErrInvalid, fmt.Sprintf("a method's name has at most %d bytes", maxMethod)}
	errNilContext = explained{fabric.ErrInvalid, "the context is nil; pass context.Background()"}
	errNoService  = explained{fabric.ErrInvalid, `the service's name is empty; give one such as "store"`}
	errNoServer   = explained{fabric.ErrRefused, "that service is no rpc server; open it with rpc.NewServer"}
	errBadReply   = explained{fabric.ErrUnsupported, "the server's reply is malformed"}

	refusals = map[byte]error{
		noMethod:   explained{fabric.ErrUnsupported, "the server has no such method"},
		overloaded: explained{fabric.ErrLimit, "the server has its limit of calls in flight; try again later"},
		draining:   explained{fabric.ErrRefused, "the server is shutting down"},
		unreadable: explained{fabric.ErrInvalid, "the server could not read the request"},
	}
)

// callError says which call failed. If it is not in doubt, its handler has failed or was not run.
func callError(addr, method string, cause error, inDoubt bool) error {
	err := &fabric.OpError{Op: fmt.Sprintf("call %.80q at", method), Addr: addr, Err: cause, InDoubt: inDoubt}
	switch cause := cause.(type) { //nolint:errorlint // only the outermost is replaced
	case *HandlerError:
		return err
	case *fabric.OpError:
		err.Err, err.Device = cause.Err, cause.Device
	}
	if !inDoubt {
		err.Err = fmt.Errorf("%w (%w)", err.Err, ErrNotRun)
	}
	return err
}
