package multiproc

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"strings"
	"unicode"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

// kinds are the causes that errors.Is tells apart.
var kinds = []error{
	fabric.ErrRefused, fabric.ErrRejected, fabric.ErrUnreachable, fabric.ErrAuth, fabric.ErrPeerLost,
	fabric.ErrPeerClosed, fabric.ErrClosed, fabric.ErrTruncated, fabric.ErrUnsupported, fabric.ErrLimit,
	fabric.ErrInvalid, rma.ErrBadKey, rma.ErrDenied, rma.ErrRange, context.Canceled, context.DeadlineExceeded,
}

// Must fails the test if err is not nil.
func (s *Side) Must(err error) {
	if err != nil {
		s.Helper()
		if errors.Is(context.Cause(s.Ctx), errDismissed) {
			s.Fatalf("%v (%v)", errDismissed, err)
		}
		s.Fatal(err)
	}
}

// Fails checks that err is a *fabric.OpError of the kind and of no other, and
// that its text is one printable line that holds all the words.
func (s *Side) Fails(err, kind error, words ...string) *fabric.OpError {
	s.Helper()
	if !errors.Is(err, kind) {
		s.Fatalf("got the error %v, want %q", err, kind)
	}
	op, ok := errors.AsType[*fabric.OpError](err)
	if !ok {
		s.Fatalf("%q is a %T, not a *fabric.OpError", err, err)
	}
	for _, other := range kinds {
		if errors.Is(err, other) && !errors.Is(kind, other) {
			s.Errorf("%q is %q, but also %q", err, kind, other)
		}
	}
	if strings.ContainsFunc(err.Error(), unicode.IsControl) {
		s.Errorf("%q is not one printable line", err)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			s.Errorf("%q does not say %q", err, word)
		}
	}
	return op
}

// Refused is Fails for an operation that certainly had no effect.
func (s *Side) Refused(err, kind error, words ...string) {
	s.Helper()
	if s.Fails(err, kind, words...); errors.Is(err, fabric.ErrInDoubt) {
		s.Errorf("%q is in doubt", err)
	}
}

// Same fails the test unless got and want hold the same bytes.
func (s *Side) Same(what string, got, want []byte) {
	if bytes.Equal(got, want) {
		return
	}
	s.Helper()
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	s.Fatalf("%s (%d bytes, want %d) differs from byte %d on: got %.16x, want %.16x",
		what, len(got), len(want), at, got[at:], want[at:])
}

// Equal fails the test unless got is want.
func Equal[T comparable](s *Side, what string, got, want T) {
	if got != want {
		s.Helper()
		s.Fatalf("%s is %v, want %v", what, got, want)
	}
}

// Pattern returns n bytes that depend on the seed alone and do not repeat, so
// that a misplaced piece shows. Like all memory from make, they are word-aligned.
func Pattern(seed, n int) []byte {
	b := make([]byte, 0, n+8)
	for random := rand.NewPCG(uint64(seed), 1); len(b) < n; {
		b = binary.LittleEndian.AppendUint64(b, random.Uint64())
	}
	return b[:n:n]
}

// Word reads the little-endian word at an offset.
func Word(mem []byte, off int) uint64 { return binary.LittleEndian.Uint64(mem[off:]) }

// The units of sizes.
const (
	KiB = 1 << 10
	MiB = 1 << 20
)
