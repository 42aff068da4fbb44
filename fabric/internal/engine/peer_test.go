package engine

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

func TestDialTriesEveryAddressAndIsAdmittedOnce(t *testing.T) {
	w := newWorld(t)
	dialer, silent, listener := w.open(Config{}), w.open(Config{}), w.open(Config{})
	closed := netip.MustParseAddrPort("127.0.0.1:999")
	o := w.dial(dialer, closed, silent.network.Addr(), listener.network.Addr(), listener.network.Addr())
	w.wait(dialStagger, dialer, listener)
	w.ended(o, nil)
	w.wait(dialStagger)
	if len(listener.root.Peers()) != 1 || len(silent.root.Peers()) != 0 {
		t.Fatal("the dialer should be a peer of the listener alone, once")
	}
	o = w.dial(dialer, closed, closed)
	w.run()
	w.ended(o, transport.ErrRefused)
	w.closeAll()
}

func TestAdmit(t *testing.T) {
	w := newWorld(t)
	dialer, listener := w.open(Config{}), w.open(Config{})
	var asked *Peer
	listener.root.OnAdmit = func(p *Peer) { asked = p }
	dial := func() (*outcome, *Op) {
		o := w.dial(dialer, listener.network.Addr())
		w.run()
		early := post(listener, Request{Kind: Send, Peer: asked})
		w.pending(early, "Admit to return")
		return o, early
	}

	o, early := dial()
	asked.Admit([]byte("come in"), nil)
	w.run()
	w.finished(early, nil)
	if w.ended(o, nil); string(o.peer.Hello()) != "come in" {
		t.Fatalf("the reply is %q", o.peer.Hello())
	}

	o, early = dial()
	asked.Admit(nil, errors.New("nö\n\x1b[2J\xff"))
	w.run()
	w.finished(early, transport.ErrRejected)
	if w.ended(o, transport.ErrRejected); !strings.HasSuffix(o.err.Error(), `nö\n\x1b[2J\xff`) {
		t.Fatalf("the reason is not escaped: %q", o.err)
	}

	o, early = dial()
	w.wait(testTimeout)
	w.ended(o, transport.ErrRejected)
	w.finished(early, transport.ErrRejected)
	asked.Admit(nil, nil) // too late

	o, _ = dial()
	w.wait(2*testTimeout, dialer)
	w.ended(o, transport.ErrUnreachable)
	w.closeAll()
}

func TestNewerPeerIsUnderstood(t *testing.T) {
	w := newWorld(t)
	e := w.open(Config{})
	raw := w.rawDial(e)
	recv := post(e, Request{Kind: Recv})
	w.say(raw, frame{kind: firstOptional}, plainHello, frame{kind: firstOptional + 3, body: []byte("new")}, frame{kind: frameMessage})
	if w.finished(recv, nil); len(raw.got) != 2 || raw.got[0].kind != frameCredit || raw.got[1].kind != frameWelcome {
		t.Fatalf("the answer is %+v", raw.got)
	}
}

func TestPeerThatBreaksTheProtocolIsCutOff(t *testing.T) {
	long := frame{kind: frameMessage, body: make([]byte, MaxEager)}
	for name, frames := range map[string][]frame{
		"unknown kind":     {{kind: firstOptional - 1}},
		"second hello":     {plainHello},
		"long eager":       {{kind: frameMessage, body: make([]byte, MaxEager+1)}},
		"long request":     {{kind: frameRendezvous, number: MaxSize + 1}},
		"overdraft":        {long, long},
		"false credit":     {{kind: frameCredit, number: plainCredit.number, code: 1}},
		"endless credit":   {{kind: frameCredit, number: 1 << 63}},
		"false release":    {{kind: frameRelease, number: 1 << 40}},
		"unasked `done`":   {{kind: frameDone}},
		"unasked data":     {{kind: frameReadData, body: []byte{1}}},
		"long access":      {{kind: frameRead, number: MaxSize + 1}},
		"wrong length":     {{kind: frameWrite, number: 2, body: []byte{1}}},
		"unasked `placed`": {{kind: framePlaced}},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			e := w.open(Config{Budget: MinBudget})
			raw, p := w.rawConnect(e)
			w.say(raw, frames...)
			w.want(p.Err(), transport.ErrPeerLost)
			w.closeAll()
		})
	}
}

func TestSilentDialerIsDropped(t *testing.T) {
	w := newWorld(t)
	raw := w.rawDial(w.open(Config{}))
	w.wait(testTimeout)
	if w.say(raw); !raw.ended {
		t.Fatal("a dialer that sent no hello keeps its connection")
	}
}

func TestCloseTellsTheTruth(t *testing.T) {
	w := newWorld(t)
	a, b := w.open(Config{}), w.open(Config{})
	closeIt := func(p *Peer) *outcome {
		o := new(outcome)
		p.Close(o.done)
		return o
	}
	send := func(p *Peer) { w.finished(post(a, Request{Kind: Send, Peer: p}), nil) }

	out, in := w.connect(a, b)
	send(out)
	crossed, other := closeIt(out), closeIt(in)
	w.run()
	w.ended(crossed, transport.ErrPeerClosed)
	w.ended(other, nil)
	w.ended(closeIt(out), nil)

	out, _ = w.connect(a, b)
	send(out)
	unanswered := closeIt(out)
	w.wait(testTimeout, a)
	w.ended(unanswered, transport.ErrPeerLost)

	out, _ = w.connect(a, b)
	send(out)
	post(a, Request{Kind: Flush, Peer: out})
	w.run()
	flushed := closeIt(out)
	w.wait(testTimeout, a)
	w.ended(flushed, nil)

	// A peer that ended earlier, and was never closed, shows in the endpoint's Close.
	out, in = w.connect(a, b)
	closeIt(in)
	send(out)
	w.run()
	var all outcome
	a.Close(all.done)
	w.ended(&all, transport.ErrPeerClosed)
}

// A header counts up to 255 arrivals, and more must not be lost or wrap around.
func TestCloseTellsTheTruthAfterManyMessages(t *testing.T) {
	for _, n := range []int{maxArrived, maxArrived + 1, maxArrived + 2, 2*maxArrived + 2, 600} {
		for _, late := range []bool{false, true} {
			w := newWorld(t)
			a, b := w.open(Config{}), w.open(Config{})
			out, in := w.connect(a, b)
			for range n {
				w.finished(post(a, Request{Kind: Send, Peer: out}), nil)
			}
			if w.run(); in.unreported != uint64(n) {
				t.Fatalf("only %d of %d messages came between two frames", in.unreported, n)
			}
			if n%2 == 0 {
				w.finished(post(b, Request{Kind: Send, Peer: in}), nil)
			}
			var o outcome
			var want error
			if late {
				in.Close(func(error) {})
				w.finished(post(a, Request{Kind: Send, Peer: out}), nil)
				want = transport.ErrPeerClosed
			}
			out.Close(o.done)
			w.run()
			if w.ended(&o, want); out.confirmed != uint64(n) {
				t.Fatalf("%d of %d messages are confirmed", out.confirmed, n)
			}
		}
	}
}

func TestWithdrawnMessage(t *testing.T) {
	w := newWorld(t)
	sender, receiver := w.open(Config{}), w.open(Config{})
	p, _ := w.connect(sender, receiver)
	request := func() *Op {
		defer w.run()
		return post(sender, Request{Kind: Send, Peer: p, Sync: true, Data: 1})
	}
	withdraw := func(op *Op) {
		sender.Cancel(op, context.Canceled)
		if w.finished(op, context.Canceled); op.InDoubt {
			t.Fatal("a message that nobody read is in doubt")
		}
		w.run()
	}

	// A receive that was already fetching it takes the next message instead.
	send := request()
	recv := post(receiver, Request{Kind: Recv})
	post(sender, Request{Kind: Send, Peer: p, Data: 2})
	withdraw(send)
	if w.finished(recv, nil); recv.Message.Data != 2 {
		t.Fatalf("received %+v", recv.Message)
	}

	send = request()
	claim := post(receiver, Request{Kind: Claim}).Message.Claim
	withdraw(send)
	w.finished(post(receiver, Request{Kind: Recv, Claim: claim}), context.Canceled)
	w.finished(post(receiver, Request{Kind: Recv, Claim: claim}), transport.ErrInvalid)
	w.closeAll()
}

func TestCancelledFetchKeepsItsPlace(t *testing.T) {
	w := newWorld(t)
	sender, receiver := w.open(Config{}), w.open(Config{})
	p, _ := w.connect(sender, receiver)
	post(sender, Request{Kind: Send, Peer: p, Sync: true, Data: 1})
	post(sender, Request{Kind: Send, Peer: p, Data: 2})
	w.run()
	recv := post(receiver, Request{Kind: Recv})
	receiver.Cancel(recv, context.Canceled)
	w.run()
	w.finished(recv, context.Canceled)
	recv = post(receiver, Request{Kind: Recv})
	w.run()
	if w.finished(recv, nil); recv.Message.Data != 1 {
		t.Fatalf("received %+v first", recv.Message)
	}
}

func TestFenceAndMessageWaitForEarlierAccesses(t *testing.T) {
	const earlier, answer = "earlier reads, writes or atomics to end", "the peer's answer"
	w := newWorld(t)
	a, b := w.open(Config{}), w.open(Config{})
	p, _ := w.connect(a, b)
	_, key := w.share(b, 8)
	start := func(kind Kind, fence bool) *Op { return post(a, Request{Kind: kind, Peer: p, Key: key, Fence: fence}) }

	w.pending(start(Write, false), answer)
	w.pending(start(Send, false), earlier)
	w.pending(start(Read, false), answer)
	w.pending(start(FetchAdd, true), earlier)
	last := start(Read, false)
	w.pending(last, earlier)
	w.run()
	w.finished(last, nil)

	// A cancelled write that went as a frame must not land after a later one.
	notify := start(WriteNotify, false)
	a.Cancel(notify, context.Canceled)
	if w.finished(notify, context.Canceled); !notify.InDoubt {
		t.Fatal("a write that is on its way is not in doubt")
	}
	last = start(Write, false)
	w.pending(last, earlier)
	w.run()
	w.finished(last, nil)
	w.closeAll()
}

// slowRelease is a device that, like hardware, lets go of memory only later.
type slowRelease struct {
	transport.Transport
	held []*region.Region
}

func (d *slowRelease) Register(*region.Region) error { return nil }

func (d *slowRelease) Deregister(r *region.Region) bool {
	d.held = append(d.held, r)
	return false
}

func TestSendWaitsForTheDeviceToLetGo(t *testing.T) {
	w, device := newWorld(t), new(slowRelease)
	receiver := w.open(Config{})
	w.wrap = func(b transport.Transport) transport.Transport {
		device.Transport = b
		return device
	}
	sender := w.open(Config{})
	p, _ := w.connect(sender, receiver)
	taken := post(sender, Request{Kind: Send, Peer: p, Sync: true})
	cancelled := post(sender, Request{Kind: Send, Peer: p, Sync: true})
	post(receiver, Request{Kind: Recv})
	w.run()
	sender.Cancel(cancelled, context.Canceled)
	w.pending(taken, "the device to let go of the buffer")
	w.pending(cancelled, "the device to let go of the buffer")
	sender.released(device.held[0])
	w.finished(taken, nil)
	sender.Finish()
	w.finished(cancelled, context.Canceled)
}

func TestAPeerForMessagesOnlyGetsLongOnes(t *testing.T) {
	w := newWorld(t)
	a, b := w.open(Config{}), w.open(Config{})
	b.root.OnAdmit = func(p *Peer) { p.Admit(nil, ErrMessagesOnly) }
	out, in := w.connect(a, b)
	_, key := w.share(b, 8)
	send := post(b, Request{Kind: Send, Peer: in, Buf: make([]byte, 2*MaxEager)})
	recv := post(a, Request{Kind: Recv, Buf: make([]byte, 2*MaxEager)})
	read := post(a, Request{Kind: Read, Peer: out, Key: key, Buf: make([]byte, 8)})
	w.run()
	w.finished(send, nil)
	w.finished(recv, nil)
	w.finished(read, region.ErrBadKey)
}
