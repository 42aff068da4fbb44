//go:build linux

package conformance

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

// cut divides buf into pieces of 0 to twice mean bytes, in order.
func cut(buf []byte, mean int, seed uint64) (pieces []fabric.Piece) {
	dice := rand.New(rand.NewPCG(seed, 0))
	for at := 0; at < len(buf); {
		n := min(dice.IntN(2*mean+1), len(buf)-at)
		pieces, at = append(pieces, fabric.Piece{Buf: buf[at : at+n], Offset: int64(at)}), at+n
	}
	return pieces
}

// scattered is cut with the keys taking turns, and the pieces shuffled.
func scattered(buf []byte, mean int, seed uint64, keys ...rma.Key) []fabric.Piece {
	pieces := cut(buf, mean, seed)
	for i := range pieces {
		pieces[i].Key = keys[i%len(keys)]
	}
	rand.New(rand.NewPCG(seed, 1)).Shuffle(len(pieces), func(i, j int) { pieces[i], pieces[j] = pieces[j], pieces[i] })
	return pieces
}

var pieceShapes = []struct{ size, mean int }{{0, 1}, {900, 5}, {16 * kib, 100}, {100 * kib, 700}, {2 * mib, 40 * kib}, {2 * mib, 4 * kib}, {3 * mib, mib}}

func TestPiecesAreWrittenAndRead(t *testing.T) {
	run(t, func(s *side) {
		s.Listen()
		mem := make([]byte, 3*mib)
		s.Share("one", mem, all)
		s.Share("other", mem, all)
		for i, shape := range pieceShapes {
			m := s.Expect(anything, []byte("written"))
			s.Same("the region", mem[:shape.size], pattern(i, shape.size))
			s.Send(m.From, 0, nil)
		}
		s.Echo()
	}, func(s *side) {
		p, keys := s.Dial(), []rma.Key{s.Key("one"), s.Key("other")}
		for i, shape := range pieceShapes {
			data, back := pattern(i, shape.size), make([]byte, shape.size)
			pieces := append([]fabric.Piece{}, scattered(data, shape.mean, 1, keys...)...)
			s.Do(fabric.Op{Kind: fabric.OpWriteNotify, Peer: p, Pieces: pieces, Msg: []byte("written")})
			s.Expect(anything, nil)
			s.Must(p.ReadMany(s.Ctx, scattered(back, shape.mean, 2, keys...)))
			s.Same("what was read", back, data)
		}
	})
}

func TestPiecesAreGatheredAndScattered(t *testing.T) {
	// Each shape goes from pieces to a buffer, from a buffer to pieces, and from pieces to pieces.
	each := func(f func(data []byte, mean int, gather, scatter bool)) {
		for i, shape := range pieceShapes[1:] {
			for way := 1; way <= 3; way++ {
				f(pattern(3*i+way, shape.size), shape.mean, way&1 != 0, way&2 != 0)
			}
		}
	}
	op := func(kind fabric.OpKind, p *fabric.Peer, buf []byte, mean int, inPieces bool) fabric.Op {
		if inPieces {
			return fabric.Op{Kind: kind, Peer: p, Pieces: cut(buf, mean, uint64(kind)), Sync: mean == 5}
		}
		return fabric.Op{Kind: kind, Peer: p, Buf: buf}
	}
	run(t, func(s *side) {
		s.Listen()
		each(func(data []byte, mean int, _, scatter bool) {
			buf := make([]byte, len(data)+9)
			got := s.Do(op(fabric.OpRecv, nil, buf, mean, scatter))[0].Message
			s.Same("the message", buf[:got.Len], data)
		})
		short := make([]byte, 70*kib)
		s.Q.Post(op(fabric.OpRecv, nil, short, kib, true))
		s.Fails(s.Take(1)[0].Err, fabric.ErrTruncated, "71680")
		s.Same("its start", short, pattern(0, mib)[:len(short)])
	}, func(s *side) {
		p := s.Dial()
		each(func(data []byte, mean int, gather, _ bool) { s.Do(op(fabric.OpSend, p, data, mean, gather)) })
		s.Do(op(fabric.OpSend, p, pattern(0, mib), kib, true))
	})
}

func TestOneBadPieceFailsAllAndSendsNoNotice(t *testing.T) {
	run(t, onlyRightNotices, func(s *side) {
		p, key := s.Dial(), s.Key("key")
		for _, bad := range []int{0, 59, 60, 140} {
			// This side refuses the first key's offset, and the peer the second's.
			for _, badKey := range []rma.Key{key, forge(s, key, all, 2*mib)} {
				pieces := scattered(make([]byte, mib), 4*kib, 3, key)
				pieces[bad] = fabric.Piece{Buf: make([]byte, 8), Key: badKey, Offset: mib}
				named := fmt.Sprintf("piece %d:", bad)
				s.Q.Post(fabric.Op{Kind: fabric.OpWriteNotify, Peer: p, Pieces: pieces, Tag: wrongTag})
				s.Fails(s.Take(1)[0].Err, rma.ErrRange, named)
				s.Fails(p.ReadMany(s.Ctx, pieces), rma.ErrRange, named)
			}
		}
		s.Fails(p.WriteMany(s.Ctx, make([]fabric.Piece, s.E.Limits().MaxPieces+1)), fabric.ErrLimit, "pieces")
		s.Q.Post(fabric.Op{Kind: fabric.OpSend, Peer: p, Buf: []byte{1}, Pieces: []fabric.Piece{{}}})
		s.Fails(s.Take(1)[0].Err, fabric.ErrInvalid, "both")
		s.Must(p.WriteMany(s.Ctx, nil))
		s.Send(p, 0, nil)
	})
}
