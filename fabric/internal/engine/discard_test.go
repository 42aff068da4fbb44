package engine

import (
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

func TestDiscardsTakeOneMessageEachAndAreBounded(t *testing.T) {
	w := newWorld(t)
	a, b := w.open(Config{}), w.open(Config{})
	out, in := w.connect(a, b)
	for tag := range uint64(MaxDiscards + 1) {
		w.must(b.root.Discard(in, tag, 0, 0))
	}
	if now := b.root.Activity(); now.Pending != 0 || now.Oldest != nil || in.pending.Len() != MaxDiscards {
		t.Errorf("%d discards wait, and show as %+v", in.pending.Len(), now)
	}
	var sends []*Op
	for _, tag := range []uint64{0, 1, 1} {
		sends = append(sends, post(a, Request{Kind: Send, Peer: out, Tag: tag}))
	}
	sends = append(sends, post(a, Request{Kind: Send, Peer: out, Tag: 2, Buf: make([]byte, 1<<20)}))
	w.run()
	for _, op := range sends {
		w.finished(op, nil)
	}
	// The first discard was forgotten, and the second has had its message.
	for tag, want := range []bool{true, true, false} {
		if _, found, _ := b.root.Probe(in, uint64(tag), 0, 0); found != want || in.unreceived.Len() != 2 {
			t.Errorf("of %d messages left, one with tag %d: %v", in.unreceived.Len(), tag, found)
		}
	}
	out.Close(func(error) {})
	w.run()
	w.want(b.root.Discard(in, 5, 0, 0), transport.ErrPeerClosed)
	if n := b.root.discards.Len(); n != 0 {
		t.Errorf("%d discards outlast their peer", n)
	}
	w.closeAll()
}
