package engine

import (
	"errors"
	"slices"

	"github.com/xfab-io/xfab/fabric/internal/container"
)

// A message, or a fenced write of a flag, tells the peer that the writes before it are
// in place. So within a sequence, which is what one queue posts, a write that fails
// takes those later ones with it. None of them has left, as they wait for the write.

// NewSequence returns a value for Request.Sequence.
func (s *Service) NewSequence() uint64 { return s.engine.next() }

// Writes tells whether k changes the peer's memory.
func (k Kind) Writes() bool {
	return k == Write || k == WriteNotify || k == FetchAdd || k == CompareSwap
}

// Sends tells whether k delivers a message.
func (k Kind) Sends() bool { return k == Send || k == WriteNotify }

// Announces tells whether such an operation vouches for the writes before it.
func (k Kind) Announces(fence bool) bool { return k.Sends() || fence && k.Writes() }

// WriteFailed tells whether the ended op should have changed the peer's memory, and may not have.
func (op *Op) WriteFailed() bool { return op.Err != nil && op.Kind.Writes() && !op.placed }

type afterWriteError struct{ cause error }

func (e afterWriteError) Error() string {
	return "not sent, because an earlier write on its queue failed: " + e.cause.Error()
}

func (e afterWriteError) Unwrap() error { return e.cause }

// AfterFailedWrite returns the error of a message that follows a write that failed with cause.
func AfterFailedWrite(cause error) error {
	if errors.As(cause, new(afterWriteError)) {
		return cause
	}
	return afterWriteError{cause}
}

func (op *Op) sequenceKey() container.Key {
	return container.Key{Group: op.Sequence, Value: op.Peer.id}
}

// follow notes the new op, if an earlier write may yet fail it.
func (p *Peer) follow(op *Op) {
	if op.Sequence != 0 && op.Kind.Announces(op.Fence) && p.accesses.Len() > 0 {
		p.service.followers.At(op.sequenceKey()).Push(&op.sequenceLink, op)
	}
}

// takeFollowers returns, newest first, the operations that the failed write takes with it.
func (op *Op) takeFollowers() (later []*Op) {
	index := &op.service.followers
	// The messages of a peer that is ending fail anyway, with a better reason.
	for op.Peer != nil && op.Peer.state <= open && index.First(op.sequenceKey()) != nil {
		last := index.At(op.sequenceKey()).Last()
		if last.order < op.order {
			break
		}
		last.sequenceLink.Remove()
		later = append(later, last)
	}
	return later
}

// finishWithFollowers reports the failed write, and then those that it takes with it.
func (op *Op) finishWithFollowers() {
	followers, err := op.takeFollowers(), AfterFailedWrite(op.Err)
	if op.Done != nil {
		op.Done(op)
	}
	for _, later := range slices.Backward(followers) {
		later.failFollower(err)
	}
}

// failFollower is cancel without the pump, which would send the next follower.
func (op *Op) failFollower(err error) {
	switch p := op.Peer; {
	case op.cancelled != nil:
	case op.stage == accessing:
		op.cancelled = err
		p.cancelAccess(op)
	default:
		p.dropAccess(op)
		op.InDoubt = op.placed
		op.finish(err)
	}
}
