//go:build provider

package fi

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

// An Errno is one of libfabric's error numbers.
type Errno int //nolint:errname // as in package syscall

// A CallError is the provider's own objection to a call: a number and a sentence.
type CallError struct {
	code     Errno
	sentence string
}

func (r *CallError) Error() string { return r.sentence }
func (r *CallError) Unwrap() error { return r.code }

// Errorf returns a CallError.
func Errorf(code Errno, format string, args ...any) error {
	return &CallError{code, "xfab: " + fmt.Sprintf(format, args...)}
}

var errnos = []struct {
	kind error
	code Errno
}{
	{fabric.ErrTruncated, ErrTruncated},
	{context.Canceled, ErrCanceled},
	{fabric.ErrClosed, ErrCanceled},
	{fabric.ErrRefused, ErrConnRefused},
	{fabric.ErrRejected, ErrConnRefused},
	{fabric.ErrUnreachable, ErrHostUnreach},
	{fabric.ErrAuth, ErrAccess},
	{fabric.ErrPeerLost, ErrConnAborted},
	{fabric.ErrPeerClosed, ErrConnReset},
	{rma.ErrBadKey, ErrKeyRejected},
	{rma.ErrDenied, ErrAccess},
	{rma.ErrRange, ErrInvalid},
	{syscall.EADDRINUSE, ErrAddrInUse},
	{syscall.EADDRNOTAVAIL, ErrAddrNotAvail},
	{syscall.EMFILE, ErrTooManyFiles},
	{fabric.ErrUnsupported, ErrNotSupported},
	{fabric.ErrLimit, ErrNoSpace},
	{fabric.ErrInvalid, ErrInvalid},
}

// ErrnoOf returns the number that stands for err.
func ErrnoOf(err error) Errno {
	if code, ok := errors.AsType[Errno](err); ok {
		return code
	}
	for _, e := range errnos {
		if errors.Is(err, e.kind) {
			return e.code
		}
	}
	return ErrIO
}
