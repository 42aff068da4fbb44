package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// An access with Pieces is carried out in parts, each an Op of the engine's own: a piece that
// the transport takes, or else as many as one request frame can list.

const (
	// MaxPieces bounds the pieces of an operation.
	MaxPieces = 1 << 16
	// maxListed bounds those of a part, and maxParts the parts under way, which leaves slots for others.
	maxListed, maxParts = 60, maxSlots / 2
)

var spareParts = sync.Pool{New: func() any { return new(Op) }}

// partState is an Op's as the whole, or as a part.
type partState struct {
	parts  container.List[Op]
	whole  *Op
	pooled *region.Pieces // the room for its Pieces
	// piece is the next that the whole will start, or the one at which a part starts or has failed.
	piece int
}

var sparePieces = sync.Pool{New: func() any { return new(region.Pieces) }}

// SetPieces gives op a copy of n pieces, until Forget.
func (op *Op) SetPieces(n int, piece func(i int) region.Piece) {
	n = min(n, MaxPieces+1) // enough to be refused
	op.pooled = sparePieces.Get().(*region.Pieces)
	*op.pooled = slices.Grow(*op.pooled, n+1)
	op.Pieces = (*op.pooled)[:n]
	for i, end := 0, 0; i < n; i++ {
		op.Pieces[i] = piece(i)
		end = min(end+len(op.Pieces[i].Buf), MaxSize+1)
		op.Pieces[i].End = end
	}
}

func (op *Op) forgetPieces() {
	clear(op.Pieces)
	sparePieces.Put(op.pooled)
	op.Pieces, op.pooled = nil, nil
}

// Len is the length of op's buffer, or of its pieces together.
func (op *Op) Len() int { return len(op.Buf) + op.Pieces.Len() }

// fill copies as much of an eager message as op has room for.
func (op *Op) fill(message []byte) region.Verdict {
	if op.Pieces != nil {
		return op.Pieces.Scatter(message)
	}
	return region.Copy(op.Buf, message)
}

func (op *Op) checkPieces() error {
	switch {
	case len(op.Pieces) > MaxPieces:
		return transport.Faultf(transport.ErrLimit, "the pieces are over the limit of %d for one operation", MaxPieces).Try("split it")
	case len(op.Pieces) > 0 && op.Pieces[len(op.Pieces)-1].End > MaxSize:
		return transport.Faultf(transport.ErrLimit, "the pieces together are over the limit of %d bytes for one operation", MaxSize).Try("split it")
	case len(op.Buf) > 0:
		return transport.Faultf(transport.ErrInvalid, "the operation has both Buf and Pieces").Try("set one of them")
	case op.Kind == FetchAdd || op.Kind == CompareSwap:
		return transport.Faultf(transport.ErrInvalid, "an atomic has no Pieces").Try("set Key and Offset")
	}
	op.Buf = nil
	return nil
}

func inPiece(i int, err error) error { return fmt.Errorf("piece %d: %w", i, err) }

// startParts starts as many parts of op as may be under way.
func (p *Peer) startParts(op *Op) {
	for op.piece < len(op.Pieces) && op.parts.Len() < maxParts {
		part, piece := spareParts.Get().(*Op), &op.Pieces[op.piece]
		part.whole, part.piece = op, op.piece
		op.parts.Push(&part.queueLink, part)
		ref, _, _ := piece.Key.Parts()
		part.rma = transport.RMA{Verb: op.rma.Verb, Ref: ref, Offset: uint64(piece.Offset), Buf: piece.Buf, Owner: part}
		if p.offloadAccess(part) {
			op.piece++
			continue
		}
		part.Pieces, part.rma.Buf = op.Pieces[op.piece:min(op.piece+maxListed, len(op.Pieces))], nil
		op.piece += len(part.Pieces)
		part.transfer = transfer{op: part, length: part.Pieces.Len()}
		p.request(part)
	}
}

// partCompleted takes the outcome of a part. The first that fails stops the others.
func (p *Peer) partCompleted(part *Op) {
	op, err := part.whole, part.rma.Err
	part.queueLink.Remove()
	op.rma.InDoubt = op.rma.InDoubt || err == nil || part.rma.InDoubt
	if err != nil && p.state == open && !errors.Is(err, context.Canceled) {
		err = inPiece(part.piece, err)
	}
	part.whole, part.Pieces, part.rma.Buf = nil, nil, nil
	spareParts.Put(part)
	switch {
	case op.rma.Err != nil:
	case err != nil:
		p.stopParts(op, err)
	case p.state == open:
		p.startParts(op)
	case op.piece < len(op.Pieces):
		op.rma.Err = p.err
	}
	if op.parts.Len() == 0 {
		p.completed(op)
	}
}

func (p *Peer) stopParts(op *Op, why error) {
	if op.rma.Err == nil {
		op.rma.Err = why
		for part := range op.parts.All {
			p.cancelAccess(part)
		}
	}
}
