package engine

import (
	"net/netip"
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// fill sends messages with tag 1 until one does not complete, and returns that one.
func (w *world) fill(p *Peer, size int) (stuck *Op, sent int) {
	for ; ; sent++ {
		op := post(p.engine, Request{Kind: Send, Peer: p, Tag: 1, Buf: make([]byte, size)})
		for range 4 {
			if op.Pending() {
				w.wait(catchUpTime)
			}
		}
		if op.Pending() {
			return op, sent
		}
	}
}

func TestFullReceiverBlocksNothingElse(t *testing.T) {
	w := newWorld(t)
	receiver, sender := w.open(Config{Budget: MinBudget}), w.open(Config{})
	_, key := w.share(receiver, 8)
	var flooder *Peer
	for range 10 {
		flooder, _ = w.connect(sender, receiver)
		stuck, _ := w.fill(flooder, 1000)
		w.pending(stuck, "the peer to receive the message")
		w.audit(receiver)
	}
	if receiver.Buffered() > MinBudget*3/4 || receiver.Buffered() < MinBudget/4 {
		t.Fatalf("the receiver holds %d bytes", receiver.Buffered())
	}
	newcomer, _ := w.connect(sender, receiver)
	for range 100 {
		for _, p := range []*Peer{newcomer, flooder} {
			ops := []*Op{
				post(sender, Request{Kind: Send, Peer: p, Tag: 2, Buf: make([]byte, MaxEager)}),
				post(receiver, Request{Kind: Recv, Tag: 2, Buf: make([]byte, MaxEager)}),
			}
			w.run()
			w.finished(ops[0], nil)
			w.finished(ops[1], nil)
		}
	}
	var last *Op
	for range 100 {
		last = post(sender, Request{Kind: Send, Peer: flooder, Tag: 1})
	}
	add := post(sender, Request{Kind: FetchAdd, Peer: flooder, Key: key, Fence: true})
	w.run()
	w.pending(last, "the peer to receive earlier messages")
	w.finished(add, nil)
	w.closeAll()
}

func TestIdleCreditIsRecalled(t *testing.T) {
	w := newWorld(t)
	receiver, sender := w.open(Config{Budget: 4 * MinBudget}), w.open(Config{})
	var first int
	for i := range 20 {
		p, _ := w.connect(sender, receiver)
		_, sent := w.fill(p, 4000)
		for range sent + 1 {
			post(receiver, Request{Kind: Recv, Tag: 1, Buf: make([]byte, 4000)})
		}
		w.run()
		w.audit(receiver)
		if i == 0 {
			first = sent
		}
		if sent < first/2 || sent < 100 {
			t.Fatalf("peer %d got room for %d messages, and the first for %d", i, sent, first)
		}
	}
	w.closeAll()
}

func TestPingPongSendsNothingButItsMessages(t *testing.T) {
	w := newWorld(t)
	a, b := w.open(Config{}), w.open(Config{})
	toB, toA := w.connect(a, b)
	before := a.events + b.events
	const rounds = 1000
	for range rounds {
		for _, p := range []*Peer{toB, toA} {
			post(p.engine, Request{Kind: Send, Peer: p, Buf: make([]byte, 1000)})
			w.run()
			sent := w.sends
			post(map[*Peer]*Engine{toB: b, toA: a}[p], Request{Kind: Recv, Buf: make([]byte, 1000)})
			if w.run(); w.sends != sent {
				t.Fatal("a frame went without a message")
			}
		}
	}
	// Credit rides with a message, once an eighth of the window is owed.
	grants := 2 * rounds * (1000 + overhead) / (toA.window / 8)
	if frames := int(a.events + b.events - before); frames < 2*rounds || frames > 2*rounds+grants {
		t.Fatalf("%d frames for %d messages", frames, 2*rounds)
	}
}

func TestMessagesOfPastPeersStayWithinTheBudget(t *testing.T) {
	w := newWorld(t)
	receiver, sender := w.open(Config{Budget: MinBudget, MaxPeers: 4}), w.open(Config{})
	for range 100 {
		o := w.dial(sender, receiver.network.Addr())
		if w.run(); o.err != nil {
			w.ended(o, transport.ErrLimit)
			for receiver.Buffered() > 0 {
				post(receiver, Request{Kind: Recv, Tag: 1})
			}
			if p, _ := receiver.root.Accept(); p != nil {
				t.Fatal("Accept gave a peer that has ended and left nothing")
			}
			w.connect(sender, receiver)
			w.closeAll()
			return
		}
		w.fill(o.peer, 1000)
		o.peer.Close(func(error) {})
		w.run()
		w.audit(receiver)
	}
	t.Fatal("the receiver never refused a peer")
}

func TestBusyReceiverGetsNeitherOffersNorAWiderWindow(t *testing.T) {
	w := newWorld(t)
	receiver, sender := w.open(Config{}), w.open(Config{})
	out, in := w.connect(sender, receiver)
	window, buf := in.window, make([]byte, 1000)
	for range 2000 {
		post(sender, Request{Kind: Send, Peer: out, Buf: buf})
	}
	for range 2000 {
		w.wait(catchUpTime / 100)
		w.finished(post(receiver, Request{Kind: Recv, Buf: buf}), nil)
	}
	if out.counts.Stalls == 0 || in.window != window {
		t.Fatalf("after %d stalls the window has gone from %d to %d", out.counts.Stalls, window, in.window)
	}
}

// A grant that waits for room in the network is not recalled, or its sender would wait for ever.
func TestGrantThatWaitsForRoomIsNotRecalled(t *testing.T) {
	w := newWorld(t)
	receiver, sender := w.open(Config{Budget: MinBudget}), w.open(Config{})
	out, in := w.connect(sender, receiver)
	out.onRecall(&frame{number: uint64(receiver.budget.floor)}) // down to the floor
	w.run()
	in.blocked = true
	send := post(sender, Request{Kind: Send, Peer: out, Buf: make([]byte, MaxEager)})
	w.run()
	w.pending(send, "the peer to receive earlier messages")
	receiver.budget.recall(nil)
	(*events)(in).Writable()
	w.run()
	w.finished(send, nil)
}

// A sender that was told "full" does not ask again, so the receiver must speak when it has room.
func TestFullReceiverTellsOfRoomHoweverLittle(t *testing.T) {
	for _, size := range []int{0, 1000} {
		w := newWorld(t)
		receiver, sender := w.open(Config{Budget: MinBudget}), w.open(Config{})
		out, in := w.connect(sender, receiver)
		w.fill(out, size)
		for out.outbox.Len() == 0 { // until not even a rendezvous request can leave
			post(sender, Request{Kind: Send, Peer: out, Tag: 1})
			w.wait(catchUpTime)
		}
		post(sender, Request{Kind: Send, Peer: out, Tag: 2})
		for in.held > in.window*7/8 {
			w.finished(post(receiver, Request{Kind: Recv, Tag: 1, Buf: make([]byte, size)}), nil)
		}
		last := post(receiver, Request{Kind: Recv, Tag: 2})
		for range 4 {
			w.wait(catchUpTime)
		}
		w.finished(last, nil)
		w.audit(receiver)
		w.closeAll()
	}
}

func TestPastPeersThemselvesCountInTheBudget(t *testing.T) {
	w := newWorld(t)
	receiver, sender := w.open(Config{Budget: MinBudget}), w.open(Config{})
	const leastHeap = 2 << 10 // of a peer with the longest hello
	for range MinBudget / leastHeap {
		o := new(outcome)
		sender.Root().Connect([]netip.AddrPort{receiver.network.Addr()}, "", make([]byte, MaxHello), o.connected)
		if w.run(); o.err != nil {
			w.ended(o, transport.ErrLimit)
			w.audit(receiver)
			for receiver.Buffered() > 0 {
				w.finished(post(receiver, Request{Kind: Recv}), nil)
			}
			w.connect(sender, receiver)
			w.closeAll()
			return
		}
		post(sender, Request{Kind: Send, Peer: o.peer})
		w.run()
		o.peer.Close(func(error) {})
		w.run()
	}
	t.Fatal("the receiver keeps more past peers than fit in its budget")
}
