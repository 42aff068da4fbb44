package wire

import (
	"bytes"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"
)

func TestAPlainPacketIsAnOrdinaryOne(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		h := Header{Type: Data, Flags: Flags(random.Uint32()), Session: SessionID(random.Uint64()), Number: random.Uint32()}
		received, largest, run := random.Uint64(), random.Uint64(), random.Uint64N(MaxRun+1)
		delay, piece := time.Duration(random.Int64N(int64(100*time.Millisecond))), Piece{Kind: StreamPiece, Offset: random.Uint64()}

		want := piece.Append(AppendRun(AppendAck(AppendReceived(h.Append(nil), received), h.Lane(), 1, largest, delay), 0, run))
		var got [PlainSize]byte
		if PutPlain(&got, h, received, largest, run, delay, piece.Offset); !bytes.Equal(got[:], want) {
			t.Fatalf("got %x, want %x", got, want)
		}

		body := slices.Concat(want[HeaderSize:], []byte("data"))
		if !IsPlain(body, h.Lane()) || IsPlain(body, h.Lane()^1) {
			t.Fatalf("%x is not plain on lane %d alone", body, h.Lane())
		}
		// Whatever still passes for plain after damage must read as Body does.
		body[random.IntN(len(body))] = byte(random.IntN(12))
		if body = body[:len(body)-random.IntN(6)]; !IsPlain(body, h.Lane()) {
			continue
		}
		p, ack := Plain(body), Plain(body).Ack()
		quick := Body{Received: p.Received(), Piece: Piece{Kind: StreamPiece, Offset: p.Offset()}, Data: p.Data()}
		quick.Acks[h.Lane()] = ack[:]
		var slow Body
		if err := slow.Parse(body); err != nil || !reflect.DeepEqual(slow, quick) {
			t.Fatalf("%x reads as %+v, %v, and by the short cut as %+v", body, slow, err, quick)
		}
	}
}
