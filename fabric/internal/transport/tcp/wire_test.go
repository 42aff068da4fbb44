package tcp

import (
	"bytes"
	"reflect"
	"slices"
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

func guard(encrypted bool) *protection {
	g := new(protection)
	if encrypted {
		g.encrypt(sessionKey{1})
	}
	return g
}

func nextHeader(g *protection, c transport.Chunk, h header) (b [headerSize]byte) {
	g.next()
	g.putHeader(b[:], &c, h)
	return b
}

var someChunk = transport.Chunk{Label: 1<<40 | 5, Offset: 1 << 20, Length: 70_000, Frames: []byte("frames"), FramesEnd: 99}

func TestHeaderIsRefusedUnlessWholeAndInTurn(t *testing.T) {
	for _, encrypted := range []bool{false, true} {
		sender := guard(encrypted)
		first, second := nextHeader(sender, someChunk, header{}), nextHeader(sender, someChunk, header{})
		for bit := range 8 * headerSize {
			b := first
			b[bit/8] ^= 1 << (bit % 8)
			if _, ok := guard(encrypted).parseHeader(&b, new(transport.Chunk)); ok {
				t.Errorf("encrypted %v: bit %d may flip", encrypted, bit)
			}
		}
		if _, ok := guard(encrypted).parseHeader(&second, new(transport.Chunk)); ok {
			t.Errorf("encrypted %v: the second header passes for the first", encrypted)
		}
	}
}

func TestBothSidesChangeKeysTogether(t *testing.T) {
	sender, receiver := guard(true), guard(true)
	sender.count, receiver.count = chunksPerKey-2, chunksPerKey-2
	for range 4 {
		b, got := nextHeader(sender, someChunk, header{missing: true}), transport.Chunk{}
		if h, ok := receiver.parseHeader(&b, &got); !ok || !h.missing || !reflect.DeepEqual(got, someChunk) {
			t.Fatalf("header %d reads as %+v, %+v, %v", sender.count, got, h, ok)
		}
	}
	if sender.key == guard(true).key {
		t.Error("the key has not changed")
	}
}

// FuzzHeader gives any fields a good checksum or tag, as a peer could.
func FuzzHeader(f *testing.F) {
	good := nextHeader(guard(false), someChunk, header{})
	for _, fields := range [][]byte{good[:], nil, bytes.Repeat([]byte{0xff}, fieldsSize)} {
		f.Add(fields, false)
		f.Add(fields, true)
	}
	f.Fuzz(func(t *testing.T, fields []byte, encrypted bool) {
		var b [headerSize]byte
		copy(b[:fieldsSize], fields)
		g := guard(encrypted)
		if g.next(); encrypted {
			g.cipher.Seal(b[:0], g.nonceFor(0), b[:fieldsSize], nil)
		} else {
			le.PutUint64(b[fieldsSize+4:], g.count)
			le.PutUint32(b[headerSize-4:], checksum(0, headerSize-4, b[:]))
		}
		var c, again transport.Chunk
		h, ok := guard(encrypted).parseHeader(&b, &c)
		if !ok {
			return
		}
		if c.Offset < 0 || c.Length <= 0 || c.Length > transport.MaxChunk || len(c.Frames) > transport.MaxChunkFrames {
			t.Fatalf("%+v has passed", c)
		}
		back := nextHeader(guard(encrypted), c, h)
		if h2, ok := guard(encrypted).parseHeader(&back, &again); !ok || h2 != h || !reflect.DeepEqual(c, again) {
			t.Fatalf("%+v reads back as %+v", c, again)
		}
	})
}

// FuzzPackets checks that the packets of a tunnel do not depend on how its bytes arrive.
func FuzzPackets(f *testing.F) {
	two := append(appendPrefix(append(appendPrefix(nil, 1), 'a'), 3), "bcd"...)
	f.Add(two, uint8(0))
	f.Add(appendPrefix(two, 0), uint8(4))
	f.Add(appendPrefix(two, maxPacket+1), uint8(2))
	f.Add(append(two, 1, 0, 0, 0, 0), uint8(6))
	f.Fuzz(func(t *testing.T, stream []byte, step uint8) {
		split := func(step int) (joined []byte, ok bool) {
			var packet, rest []byte
			for part := range slices.Chunk(stream, step) {
				for packet, rest, ok = cutPacket(append(rest, part...)); packet != nil; packet, rest, ok = cutPacket(rest) {
					joined = append(appendPrefix(joined, len(packet)), packet...)
				}
				if !ok {
					return joined, false
				}
				if len(rest) >= packetPrefix+maxPacket {
					t.Fatalf("%d bytes wait for the end of a packet", len(rest))
				}
			}
			return append(joined, rest...), true
		}
		whole, wholeOK := split(len(stream) + 1)
		parts, partsOK := split(int(step) + 1)
		if wholeOK != partsOK || !bytes.Equal(whole, parts) || !bytes.HasPrefix(stream, whole) || wholeOK && len(whole) != len(stream) {
			t.Fatalf("%x gives %x, %v at once and %x, %v in parts", stream, whole, wholeOK, parts, partsOK)
		}
	})
}
