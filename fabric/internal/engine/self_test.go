package engine

import "testing"

func TestCloseAfterASendToSelfReportsNoLoss(t *testing.T) {
	w := newWorld(t)
	e := w.open(Config{})
	recv := post(e, Request{Kind: Recv, Buf: make([]byte, 1)})
	w.finished(post(e, Request{Kind: Send, Peer: e.Root().Self(), Buf: []byte("x")}), nil)
	var o outcome
	e.Root().Self().Close(o.done)
	w.run()
	w.ended(&o, nil)
	w.finished(recv, nil)
}
