package bench

import (
	"context"
	"math/rand/v2"
	"slices"

	"github.com/xfab-io/xfab/fabric"
)

// setBuffer gives op its buffer: whole, or cut into the Spec's pieces and shuffled. Both sides
// shuffle alike, so every byte still ends up where one contiguous operation puts it.
func (l *flow) setBuffer(op *fabric.Op, buf []byte) {
	n, size := int64(l.spec.Pieces), int64(len(buf))
	if n == 0 {
		op.Buf = buf
		return
	}
	op.Pieces = op.Pieces[:0]
	for _, i := range l.order {
		from, to := int64(i)*size/n, int64(i+1)*size/n
		op.Pieces = append(op.Pieces, fabric.Piece{Buf: buf[from:to], Key: op.Key, Offset: op.Offset + from})
	}
}

func shuffled(n int) []int {
	order := rand.New(rand.NewPCG(0, 0)).Perm(n) //nolint:gosec // both sides need the same order
	if slices.IsSorted(order) {
		slices.Reverse(order)
	}
	return order
}

// A scatteredEcho is one side of a ping-pong in pieces, for which there is no blocking call.
type scatteredEcho struct {
	queue         *fabric.Queue
	send, receive fabric.Op
	ended         [1]fabric.Completion
}

// newScatteredEcho returns nil unless the Spec has pieces.
func (l *flow) newScatteredEcho(out, in []byte) *scatteredEcho {
	if l.spec.Pieces == 0 {
		return nil
	}
	e := &scatteredEcho{
		queue:   l.ep.NewQueue(),
		send:    fabric.Op{Kind: fabric.OpSend, Peer: l.peer, Tag: l.tag},
		receive: fabric.Op{Kind: fabric.OpRecv, Match: l.match()},
	}
	l.setBuffer(&e.send, out)
	l.setBuffer(&e.receive, in)
	return e
}

func (e *scatteredEcho) do(ctx context.Context, op *fabric.Op) (fabric.Message, error) {
	e.queue.Post(*op)
	if _, err := e.queue.Wait(ctx, e.ended[:]); err != nil {
		return fabric.Message{}, err
	}
	return e.ended[0].Message, e.ended[0].Err
}

func (e *scatteredEcho) close() {
	if e != nil {
		_ = e.queue.Close() // its operations' errors have been seen
	}
}
