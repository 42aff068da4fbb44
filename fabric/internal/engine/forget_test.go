package engine

import (
	"context"
	"testing"
)

func TestAReceiveWhoseFetchFellThroughKeepsNoBuffer(t *testing.T) {
	w := newWorld(t)
	sender, receiver := w.open(Config{}), w.open(Config{})
	p, _ := w.connect(sender, receiver)
	send := post(sender, Request{Kind: Send, Peer: p, Sync: true, Buf: make([]byte, 64)})
	w.run()
	recv := post(receiver, Request{Kind: Recv, Buf: make([]byte, 64)})
	sender.Cancel(send, context.Canceled)
	w.run()
	post(sender, Request{Kind: Send, Peer: p})
	w.run()
	w.finished(recv, nil)
	if recv.Forget(); recv.rma.Buf != nil {
		t.Fatal("the ended Op still points to its buffer")
	}
}
