package engine

import "testing"

func TestAMessageToSelfPassesLaterReads(t *testing.T) {
	const size = 1 << 20
	w := newWorld(t)
	e := w.open(Config{})
	self := e.Root().Self()
	_, key := w.share(e, size)
	read := Request{Kind: Read, Peer: self, Key: key, Buf: make([]byte, size)}
	reads := []*Op{post(e, read), post(e, read), post(e, read)}
	send := post(e, Request{Kind: Send, Peer: self, Buf: []byte("x")})
	for passed := 0; send.Pending(); e.Poll() {
		for i, op := range reads {
			if !op.Pending() {
				reads[i], passed = post(e, read), passed+1
			}
		}
		if passed > 100 {
			t.Fatalf("after %d reads the message still waits for %s", passed, send.Waiting())
		}
	}
}
