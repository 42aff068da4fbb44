package fabric

import (
	"context"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/internal/region"
	"github.com/xfab-io/xfab/rma"
)

// Piece is one of the buffers of an operation that has several. For a read or
// write, Key and Offset name its place in the peer's memory.
type Piece struct {
	Buf    []byte
	Key    rma.Key
	Offset int64
}

// WriteMany is Write for each of the pieces, in no order, and returns once all are
// there. If one fails the error names it by its index, and others may have been written.
func (p *Peer) WriteMany(ctx context.Context, pieces []Piece) error {
	return p.callMany(ctx, engine.Write, pieces)
}

// ReadMany is Read for each of the pieces. If one fails the error names it by its index.
func (p *Peer) ReadMany(ctx context.Context, pieces []Piece) error {
	return p.callMany(ctx, engine.Read, pieces)
}

func (p *Peer) callMany(ctx context.Context, kind engine.Kind, pieces []Piece) error {
	w := newCall(kind, nil)
	w.op.SetPieces(len(pieces), func(i int) region.Piece { return pieces[i].inner() })
	_, err := p.call(ctx, w)
	return err
}

func (p *Piece) inner() region.Piece {
	return region.Piece{Buf: p.Buf, Key: region.Key(p.Key), Offset: p.Offset}
}
