package wire

import (
	"bytes"
	"errors"
	"reflect"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/region"
)

func TestExpand(t *testing.T) {
	for _, c := range []struct {
		low        uint32
		near, want uint64
	}{
		{0, 0, 0},
		{7, 0, 7},
		{0xFFFFFFFF, 0, 0xFFFFFFFF},
		{2, 0xFFFFFFFE, 1<<32 + 2},
		{0xFFFFFFFE, 1<<32 + 2, 0xFFFFFFFE},
		{5, 3<<32 + 9, 3<<32 + 5},
	} {
		if got := Expand(c.low, c.near); got != c.want {
			t.Errorf("Expand(%#x, %#x) = %#x, want %#x", c.low, c.near, got, c.want)
		}
	}
}

func TestHeaderOfAnotherVersionIsStillRead(t *testing.T) {
	want := Header{Hello, OnKernelLane, 0x1122334455667789, 3}
	packet := want.Append(nil)
	packet[1]++
	if got, err := ParseHeader(packet); got != want || !errors.Is(err, ErrVersion) {
		t.Errorf("got %+v, %v", got, err)
	}
	if _, err := ParseHeader(packet[:HeaderSize-1]); !errors.Is(err, ErrForeign) {
		t.Errorf("a short packet gave %v", err)
	}
}

func TestGuardsNoticeEveryFlippedBit(t *testing.T) {
	for _, g := range []*Guard{nil, NewGuard([32]byte{1}, FastLane)} {
		plain := append(Header{Type: Data, Session: 9}.Append(make([]byte, 0, 64)), "the body"...)
		packet := g.Seal(plain, 5)
		if body, ok := g.Open(bytes.Clone(packet), 5); !ok || string(body) != "the body" {
			t.Fatalf("opened %q, %v", body, ok)
		}
		if hidden := !bytes.Contains(packet, []byte("body")); hidden != (g != nil) {
			t.Errorf("the body is hidden: %v", hidden)
		}
		for bit := range 8 * len(packet) {
			damaged := bytes.Clone(packet)
			damaged[bit/8] ^= 1 << (bit % 8)
			if _, ok := g.Open(damaged, 5); ok {
				t.Errorf("bit %d went unnoticed", bit)
			}
		}
	}
}

func TestAKeyServesOneLaneAndEpoch(t *testing.T) {
	secret := [32]byte{1}
	sealer, opener := NewGuard(secret, FastLane), NewGuard(secret, FastLane)
	seal := func(number uint64) []byte {
		return sealer.Seal(append(Header{}.Append(make([]byte, 0, 64)), "the body"...), number)
	}
	const epoch = 1 << epochBits
	for _, number := range []uint64{epoch - 1, epoch, epoch - 2, 2 * epoch, 3, 1 << 40} {
		if _, ok := opener.Open(seal(number), number); !ok {
			t.Errorf("packet %d does not open", number)
		}
		if _, ok := opener.Open(seal(number), number+1<<32); ok {
			t.Errorf("packet %d opens under a later number", number)
		}
		if _, ok := NewGuard(secret, KernelLane).Open(seal(number), number); ok {
			t.Errorf("packet %d opens on the other lane", number)
		}
	}
}

func FuzzHeader(f *testing.F) {
	f.Add(AppendChecksum(Header{Data, AckNow, 1, 2}.Append(nil)))
	f.Fuzz(func(t *testing.T, packet []byte) {
		if h, err := ParseHeader(packet); err == nil && !bytes.HasPrefix(packet, h.Append(nil)) {
			t.Errorf("%+v is not how %x starts", h, packet)
		}
		if body, ok := Checked(packet); ok && len(body) != len(packet)-HeaderSize-ChecksumSize {
			t.Errorf("a body of %d bytes in %x", len(body), packet)
		}
	})
}

func FuzzBody(f *testing.F) {
	f.Add(everyFrame())
	f.Add(append((&Piece{Kind: ReadPiece, Op: 3, Offset: 4}).Append(AppendReceived(nil, 0)), 1))
	f.Fuzz(func(t *testing.T, p []byte) {
		var b Body
		if b.Parse(p) != nil {
			return
		}
		for _, ack := range b.Acks {
			for i := 0; ack != nil && i < ack.Runs(); i++ {
				if gap, length := ack.Run(i); max(gap, length) > MaxRun {
					t.Errorf("a run of %d after %d", length, gap)
				}
			}
		}
		if b.Data != nil && !bytes.HasSuffix(p, append(b.Piece.Append(nil), b.Data...)) {
			t.Errorf("%+v is not how %x ends", b.Piece, p)
		}
	})
}

func FuzzRecord(f *testing.F) {
	for _, r := range everyRequest() {
		f.Add(r.Append(nil))
	}
	f.Add((&Reply{Op: 1, Data: []byte{2}}).Append(nil, Done))
	f.Fuzz(func(t *testing.T, p []byte) {
		size := RecordSize(p)
		if size > len(p) {
			return
		}
		kind, body := RecordKind(p[0]), p[RecordHeader:size]
		var request Request
		if kind >= Write && kind <= CompareSwap && request.Parse(kind, body) == nil && !bytes.Equal(request.Append(nil), p[:size]) {
			t.Errorf("%+v is not %x", request, p)
		}
		var reply Reply
		if reply.Parse(body) == nil && !bytes.Equal(reply.Append(nil, kind), p[:size]) {
			t.Errorf("%+v is not %x", reply, p)
		}
	})
}

func FuzzParams(f *testing.F) {
	f.Add(append(Params{FastOnly, time.Second, 1 << 20}.Append(nil), "from a later version"...))
	f.Fuzz(func(t *testing.T, b []byte) {
		if p, err := ParseParams(b); (err == nil) != (len(b) >= paramsSize) || p.PeerTimeout < 0 || p.Capacity < 0 {
			t.Errorf("%x gave %+v, %v", b, p, err)
		}
	})
}

func everyFrame() []byte {
	b := AppendRun(AppendRun(AppendAck(AppendReceived(nil, 0x0102), FastLane, 2, 1<<32+9, 17*time.Microsecond), 0, 3), 2, 4)
	b = AppendRun(AppendAck(b, KernelLane, 1, 5, time.Second), 0, 6)
	b = AppendAbort(AppendResponse(AppendChallenge(AppendPing(b), 0xC1), 0xC2), AbortSilence)
	return append((&Piece{Kind: StreamPiece, Offset: 0x0304}).Append(b), "data"...)
}

func everyRequest() []Request {
	ref := region.Ref{ID: 7, Token: [16]byte([]byte("sixteen bytes ok"))}
	return []Request{
		{Kind: Write, Op: 0x101, Ref: ref, Offset: 16, Length: 4, Data: []byte("data")},
		{Kind: LongWrite, Op: 0x202, Ref: ref, Offset: 24, Length: 1 << 20},
		{Kind: Read, Op: 0x303, Ref: ref, Offset: 32, Length: 64},
		{Kind: FetchAdd, Op: 0x404, Ref: ref, Offset: 40, Length: 8, Operand: 1},
		{Kind: CompareSwap, Op: 0x505, Ref: ref, Offset: 48, Length: 8, Operand: 2, Expect: 3},
	}
}

func TestRequestsSurvive(t *testing.T) {
	for _, want := range everyRequest() {
		record := want.Append(nil)
		var got Request
		if err := got.Parse(want.Kind, record[RecordHeader:]); err != nil || !reflect.DeepEqual(got, want) || len(record) != want.Size() {
			t.Errorf("%+v became %+v, %v", want, got, err)
		}
	}
}
