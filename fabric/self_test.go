package fabric

import (
	"bytes"
	"testing"

	"github.com/xfab-io/xfab/rma"
)

func TestOtherCallsCompleteDuringALongCopyToSelf(t *testing.T) {
	const size = 256 << 20
	e, ctx := open(t, Config{}), testContext(t)
	source := bytes.Repeat([]byte{1}, size)
	r, err := e.Alloc(size, rma.Read|rma.Write)
	must(t, err)
	done := make(chan error, 1)
	go func() { done <- e.Self().Write(ctx, r.Key(), 0, source) }()
	// The last byte is read after the first has been seen, so a zero is from the middle of the copy.
	var first, last [1]byte
	for first[0] == 0 {
		must(t, e.Self().Read(ctx, r.Key(), 0, first[:]))
	}
	must(t, e.Self().Read(ctx, r.Key(), size-1, last[:]))
	if must(t, <-done); last[0] != 0 {
		t.Error("no call completed between the copy's first byte and its last")
	}
	if !bytes.Equal(r.Bytes(), source) {
		t.Error("the copy is wrong")
	}
}
