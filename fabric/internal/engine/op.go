package engine

import (
	"errors"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// ErrTruncated is the kind of failure of a receive whose buffer was too short.
var ErrTruncated = errors.New("message truncated")

// Kind says what an Op does. The values are those of fabric.OpKind.
type Kind uint8

// The kinds of Op.
const (
	Send Kind = iota + 1
	Recv
	Claim
	Write
	WriteNotify
	Read
	FetchAdd
	CompareSwap
	Flush
)

// Message describes a message.
type Message struct {
	From      *Peer
	Tag, Data uint64
	Len       int
	// Claim, if not zero, names a message that has been set aside.
	Claim uint64
}

// Op is one operation. It belongs to the engine from Post until Done, and may
// then be posted again. What a receive needs comes first, to touch few cache lines.
type Op struct {
	// Done, which may be nil, is called when the operation has ended.
	Done func(*Op)

	// The outcome.
	Message Message // what a Recv or Claim found
	Value   uint64  // what an atomic found
	Err     error
	InDoubt bool

	stage       stage
	placed      bool // the write of a WriteNotify has taken effect
	unwanted    bool // it is a discard
	service     *Service
	order       uint64 // its place among all operations
	since       mono.Time
	cancelled   error // why it is to end as soon as it can
	pendingLink container.Link[Op]
	queueLink   container.Link[Op] // among posted receives, or in the outbox, the fetches or the flushes

	Request

	after                    uint64 // as an access it waits for those older than this
	number                   uint64 // of its rendezvous request or its flush
	yielding                 bool   // its fetch is cancelled in favour of another message
	pushed                   bool   // its message is pushed
	timeliness               uint8  // the code for its taken frame
	source                   *region.Region
	fetching                 *message
	rma                      transport.RMA
	transfer                 transfer
	accessLink, sequenceLink container.Link[Op]
	partState
}

// Request is what an Op asks for. The fields are as in fabric.Op.
type Request struct {
	Kind                   Kind
	Fence, Sync, Unordered bool
	// Peer is the target, or for Recv and Claim the sender or nil.
	Peer *Peer
	// Tag is what is sent, or with Ignore and Claim what is matched.
	Tag, Ignore, Claim uint64
	Data               uint64
	Buf, Msg           []byte
	// Pieces, if not nil, stands for Buf, Key and Offset.
	Pieces region.Pieces

	Key             region.Key
	Offset          int64
	Operand, Expect uint64

	// Sequence is zero, or from NewSequence.
	Sequence uint64
}

// stage is what an operation is waiting for.
type stage uint8

const (
	idle      stage = iota
	matching        // a message
	fetching        // the read of an offered message
	queued          // its turn in the outbox
	held            // a fence
	accessing       // the transport's completion
	notifying       // the answer to its notify frame
	offering        // a receive at the peer
	releasing       // the transport to let go of its buffer
	flushing        // the answer to its flush frame
)

// Pending tells whether op has been posted and has not ended.
func (op *Op) Pending() bool { return op.stage != idle }

// Order is op's place among all operations.
func (op *Op) Order() uint64 { return op.order }

// Post starts op, whose Peer must be nil or one of s's. It may end at once.
func (s *Service) Post(op *Op) {
	e := s.engine
	op.Message = Message{}
	op.Value, op.Err, op.InDoubt = 0, nil, false
	op.service, op.order, op.since, op.placed, op.cancelled = s, e.next(), e.now, false, nil
	if op.Kind == Recv && op.Pieces == nil && s.postAhead(op) {
		return
	}
	if err := s.check(op); err != nil {
		op.finish(err)
		return
	}
	if p := op.Peer; op.Kind == Recv || op.Kind == Claim {
		s.receive(op)
	} else if p.closed || p.state == ended {
		op.finish(p.err)
	} else {
		p.post(op)
	}
}

func (s *Service) check(op *Op) error {
	receives := op.Kind == Recv || op.Kind == Claim
	switch {
	case s.closed:
		return errServiceClosed
	case op.Kind < Send || op.Kind > Flush:
		return transport.Faultf(transport.ErrInvalid, "%d is not a kind of operation", op.Kind).Try("set Op.Kind")
	case op.Peer == nil && !receives:
		return ErrNoPeer
	case op.Peer != nil && op.Peer.service != s:
		return ErrForeignPeer
	case op.Pieces != nil:
		if err := op.checkPieces(); err != nil {
			return err
		}
	}
	switch {
	case receives || op.Kind == Flush:
		return nil
	case len(op.Buf) > MaxSize:
		return transport.Faultf(transport.ErrLimit, "%d bytes are over the limit of %d for one operation", len(op.Buf), MaxSize).Try("split it")
	case op.Kind == Send:
		return nil
	case op.Kind == WriteNotify && len(op.Msg) > MaxEager:
		return transport.Faultf(transport.ErrLimit, "a notice of %d bytes is over the limit of %d", len(op.Msg), MaxEager).
			Try("put more of it in the write")
	}
	return op.prepareAccess()
}

// The errors for a Peer that cannot be used.
var (
	ErrNoPeer      = transport.Faultf(transport.ErrInvalid, "the Peer is nil or zero").Try("use one from Connect, Accept or a Message")
	ErrForeignPeer = transport.Faultf(transport.ErrInvalid, "the Peer belongs to another endpoint or service").Try("use the endpoint that made it")
)

// finish ends op. The engine must not touch it afterwards.
func (op *Op) finish(err error) {
	op.pendingLink.Remove()
	op.queueLink.Remove()
	if op.stage != matching {
		op.rma.Buf, op.Msg = nil, nil
		op.sequenceLink.Remove()
	}
	if op.stage, op.Err = idle, err; op.WriteFailed() {
		op.finishWithFollowers()
	} else if op.Done != nil {
		op.Done(op)
	}
}

// Cancel asks op to end early with err. It may end later, or with its own outcome.
// It ends no other operation unless op's peer is open or being admitted.
func (e *Engine) Cancel(op *Op, err error) {
	if op.stage == idle || op.cancelled != nil {
		return
	}
	op.cancelled = err
	switch p := op.Peer; op.stage {
	case matching:
		op.service.unpost(op)
		op.finish(err)
	case fetching:
		op.fetching.from.cancelAccess(op)
	case accessing:
		p.cancelAccess(op)
	case notifying:
		p.abandonNotify(op)
	case offering:
		p.withdraw(op)
	case queued, held, flushing:
		p.dropAccess(op)
		op.InDoubt = op.placed
		op.finish(err)
		p.pump()
	}
}

// Forget drops what the ended op points to, so that a pool does not keep it alive.
func (op *Op) Forget() {
	op.Peer, op.Buf, op.Message.From, op.service = nil, nil, nil, nil
	if op.pooled != nil {
		op.forgetPieces()
	}
}
