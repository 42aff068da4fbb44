package engine

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
)

const anyTag = ^uint64(0)

func seeds(n uint64) uint64 {
	if testing.Short() {
		return n / 10
	}
	return n
}

func matches(op *Op, m Message) bool {
	return (op.Peer == nil || op.Peer == m.From) && (op.Tag^m.Tag)&^op.Ignore == 0
}

// Matching agrees with two plain lists that are searched from the front.
func TestMatchingAgreesWithTwoLists(t *testing.T) {
	for seed := range seeds(100) {
		random, w := rand.New(rand.NewPCG(seed, 0)), newWorld(t)
		receiver, sender := w.open(Config{}), w.open(Config{})
		var out, in [3]*Peer
		for i := range out {
			out[i], in[i] = w.connect(sender, receiver)
		}
		var posted []*Op
		var waiting []Message
		check := func(op *Op, want Message) {
			w.run()
			if op.Kind == Claim {
				w.finished(op, nil)
				op = post(receiver, Request{Kind: Recv, Claim: op.Message.Claim})
				w.run()
			}
			if w.finished(op, nil); op.Message != want {
				t.Fatalf("seed %d: got %+v, want %+v", seed, op.Message, want)
			}
		}
		for step := range uint64(200) {
			i, tag := random.IntN(len(out)), random.Uint64N(8)
			switch action := random.IntN(9); {
			case action < 4:
				post(sender, Request{Kind: Send, Peer: out[i], Tag: tag, Data: step, Sync: random.IntN(4) == 0})
				m := Message{From: in[i], Tag: tag, Data: step}
				if at := slices.IndexFunc(posted, func(op *Op) bool { return matches(op, m) }); at < 0 {
					waiting = append(waiting, m)
				} else {
					check(posted[at], m)
					posted = slices.Delete(posted, at, at+1)
				}
			case action < 8:
				op := post(receiver, Request{
					Kind: []Kind{Recv, Recv, Claim}[random.IntN(3)], Peer: []*Peer{nil, in[i]}[random.IntN(2)],
					Tag: tag, Ignore: []uint64{0, 0, 0, 1, 6, anyTag}[random.IntN(6)],
				})
				if at := slices.IndexFunc(waiting, func(m Message) bool { return matches(op, m) }); at < 0 {
					posted = append(posted, op)
				} else {
					check(op, waiting[at])
					waiting = slices.Delete(waiting, at, at+1)
				}
			case len(posted) > 0:
				at := random.IntN(len(posted))
				receiver.Cancel(posted[at], context.Canceled)
				w.finished(posted[at], context.Canceled)
				posted = slices.Delete(posted, at, at+1)
			}
			w.run()
			if a := receiver.root.Activity(); a.Pending != len(posted) || a.Unreceived != len(waiting) {
				t.Fatalf("seed %d: %+v, want %d pending and %d unreceived", seed, a, len(posted), len(waiting))
			}
		}
		w.closeAll()
	}
}

// Whatever the interleaving, cancels and closes: each operation ends once, a message
// arrives whole and at most once, exactly once if its send succeeded, and never if
// its send failed beyond doubt.
func TestRandomTrafficLosesNothing(t *testing.T) {
	for seed := range seeds(90) {
		random, w := rand.New(rand.NewPCG(seed, 1)), newWorld(t)
		w.mode, w.cut = mode(seed%3), []int{0, 0, 61, 1400}[seed%4]
		receiver, sender := w.open(Config{Budget: MinBudget}), w.open(Config{Budget: MinBudget})
		_, key := w.share(receiver, 8<<10)
		var out [5]*Peer
		var closes [len(out)]*outcome
		for i := range out {
			out[i], _ = w.connect(sender, receiver)
		}
		content := func(id uint64) []byte {
			size := []int{8, 300, 9000, MaxEager, MaxEager, 20_000}[id%6]
			return bytes.Repeat(binary.LittleEndian.AppendUint32(nil, uint32(id)), size/4)
		}
		var ops []*Op
		ends, arrivals := map[*Op]int{}, map[uint64]int{}
		start := func(e *Engine, r Request) {
			op := &Op{Request: r, Done: func(op *Op) {
				if ends[op]++; op.Kind == Recv && op.Err == nil {
					if arrivals[op.Message.Data]++; !bytes.Equal(op.Buf[:op.Message.Len], content(op.Message.Data)) {
						t.Fatalf("seed %d: message %d is damaged", seed, op.Message.Data)
					}
				}
			}}
			ops = append(ops, op)
			e.root.Post(op)
		}
		receive := func() { start(receiver, Request{Kind: Recv, Ignore: anyTag, Buf: make([]byte, 20_000)}) }
		for id := range uint64(300) {
			i := random.IntN(len(out))
			r := Request{Peer: out[i], Tag: id % 3, Data: id, Key: key, Fence: random.IntN(8) == 0}
			switch action := random.IntN(200); {
			case action < 70:
				r.Kind, r.Buf, r.Sync = Send, content(id), random.IntN(8) == 0
				start(sender, r)
			case action < 80 && len(content(id)) <= MaxEager:
				r.Kind, r.Msg, r.Buf = WriteNotify, content(id), make([]byte, random.IntN(6000))
				start(sender, r)
			case action < 95:
				r.Kind, r.Buf = []Kind{Write, Read, FetchAdd, Flush}[random.IntN(4)], make([]byte, 8)
				start(sender, r)
			case action < 125:
				receive()
			case action < 150 && len(ops) > 0:
				op := ops[len(ops)-1-random.IntN(min(len(ops), 8))]
				op.service.engine.Cancel(op, context.Canceled)
			case action == 150 && closes[i] == nil:
				closes[i] = new(outcome)
				out[i].Close(closes[i].done)
			default:
				w.now = w.now.Add(catchUpTime / 4)
				w.engines[random.IntN(2)].Poll()
			}
			w.audit(receiver)
		}
		for w.wait(catchUpTime); receiver.root.Activity().Unreceived > 0; w.wait(catchUpTime) {
			receive()
		}
		if op := sender.root.Activity().Oldest; op != nil {
			t.Fatalf("seed %d: all is received, but an operation waits for %s", seed, op.Waiting())
		}
		w.closeAll()
		for _, o := range closes {
			if o != nil {
				w.ended(o, nil)
			}
		}
		for _, op := range ops {
			n, sends := arrivals[op.Data], op.Kind == Send || op.Kind == WriteNotify
			if ends[op] != 1 || sends && (n > 1 || !op.InDoubt && (n == 1) != (op.Err == nil)) {
				t.Fatalf("seed %d: operation %d ended %d times with %v, and arrived %d times", seed, op.Data, ends[op], op.Err, n)
			}
			if op.Err != nil && !errors.Is(op.Err, context.Canceled) && !errors.Is(op.Err, errClosed.Kind) {
				t.Fatalf("seed %d: %v", seed, op.Err)
			}
		}
	}
}
