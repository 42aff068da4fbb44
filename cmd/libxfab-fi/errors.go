//go:build provider

package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"syscall"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

// An errno is one of libfabric's error numbers.
type errno int

// A refusal is the provider's own objection to a call: a number and a sentence.
type refusal struct {
	code     errno
	sentence string
}

func (r *refusal) Error() string { return r.sentence }
func (r *refusal) Unwrap() error { return r.code }

func refuse(code errno, format string, args ...any) error {
	return &refusal{code, "xfab: " + fmt.Sprintf(format, args...)}
}

var (
	errNoMessage = refuse(eNoMessage, "peek: no matching message has arrived")
	errCanceled  = refuse(eCanceled, "the operation was canceled")
)

var errnos = []struct {
	kind error
	code errno
}{
	{fabric.ErrTruncated, eTruncated},
	{context.Canceled, eCanceled},
	{fabric.ErrClosed, eCanceled},
	{fabric.ErrRefused, eConnRefused},
	{fabric.ErrRejected, eConnRefused},
	{fabric.ErrUnreachable, eHostUnreach},
	{fabric.ErrAuth, eAccess},
	{fabric.ErrPeerLost, eConnAborted},
	{fabric.ErrPeerClosed, eConnReset},
	{rma.ErrBadKey, eKeyRejected},
	{rma.ErrDenied, eAccess},
	{rma.ErrRange, eInvalid},
	{syscall.EADDRINUSE, eAddrInUse},
	{syscall.EADDRNOTAVAIL, eAddrNotAvail},
	{fabric.ErrUnsupported, eNotSupported},
	{fabric.ErrLimit, eNoSpace},
	{fabric.ErrInvalid, eInvalid},
}

func errnoOf(err error) errno {
	if code, ok := errors.AsType[errno](err); ok {
		return code
	}
	for _, e := range errnos {
		if errors.Is(err, e.kind) {
			return e.code
		}
	}
	return eIO
}

// logWriter passes xfab's log on to libfabric's.
type logWriter struct{}

func (logWriter) Write(line []byte) (int, error) {
	logLine(warning, strings.TrimSpace(string(line)))
	return len(line), nil
}

var logger = slog.New(slog.NewTextHandler(logWriter{}, nil))
