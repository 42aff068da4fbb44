package engine

import (
	"bytes"
	"encoding/hex"
	"reflect"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

var goldenRef = region.Ref{ID: 5, Token: [16]byte{0xa0, 15: 0xaf}}

const goldenRefHex = " 05000000 a00000000000000000000000000000af "

// These bytes are what released versions send. They never change.
var goldenFrames = []struct {
	hex   string
	frame frame
}{
	{"81 808001 00 01 00 02 6462 02 6869", frame{kind: frameHello, receipt: receipt{credit: 16384}, number: 1, inset: []byte("db"), body: []byte("hi")}},
	{"82 808001 00 01 00 02 6f6b", frame{kind: frameWelcome, receipt: receipt{credit: 16384}, number: 1, body: []byte("ok")}},
	{"03 02 02 6e6f", frame{kind: frameReject, code: rejectedLimit, inset: []byte("no")}},
	{"04 0700000000000000 6869", frame{kind: frameEager, tag: 7, body: []byte("hi")}},
	{"c4 c003 01 0700000000000000 0900000000000000 21", frame{kind: frameEager, receipt: receipt{448, 1}, tag: 7, data: 9, body: []byte("!")}},
	{"05 0700000000000000 808040" + goldenRefHex, frame{kind: frameOffer, tag: 7, number: 1 << 20, ref: goldenRef}},
	{"06 0700000000000000 08" + goldenRefHex + "02 abcd 21", frame{kind: frameNotify, tag: 7, number: 8, ref: goldenRef, inset: []byte{0xab, 0xcd}, body: []byte("!")}},
	{"07 03 01", frame{kind: frameTaken, number: 3, code: takenFailed}},
	{"08 03", frame{kind: frameWithdraw, number: 3}},
	{"09 02", frame{kind: framePlaced, code: uint64(region.Denied)}},
	{"0a 01", frame{kind: frameFlush, number: 1}},
	{"0b 01", frame{kind: frameFlushed, number: 1}},
	{"8c 8001 02", frame{kind: frameReceipt, receipt: receipt{128, 2}}},
	{"0d 8003", frame{kind: frameStarved, number: 384}},
	{"0e", frame{kind: frameFull}},
	{"0f 8020", frame{kind: frameRecall, number: 4096}},
	{"10 7f", frame{kind: frameRelease, number: 127}},
	{"91 00 04", frame{kind: frameBye, receipt: receipt{messages: 4}}},
}

func unhex(s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

func (f *frame) marshal() []byte { return append(f.appendHead(nil), f.body...) }

func TestGoldenFrames(t *testing.T) {
	for _, golden := range goldenFrames {
		want := unhex(golden.hex)
		if got := golden.frame.marshal(); !bytes.Equal(got, want) {
			t.Errorf("wrote %x, want %x", got, want)
		}
		var f frame
		if !f.parse(want) || !reflect.DeepEqual(f, golden.frame) {
			t.Errorf("read %x as %+v", want, f)
		}
		whole := len(want)
		if layouts[f.kind]&withBody != 0 {
			whole -= len(f.body)
		} else if extended := new(frame); !extended.parse(append(want, 1, 2, 3)) || !reflect.DeepEqual(*extended, f) {
			t.Errorf("an extension after %x was not skipped", want)
		}
		for n := range whole {
			if new(frame).parse(want[:n]) {
				t.Errorf("%x was taken for a whole frame", want[:n])
			}
		}
	}
}

func TestLongestFrameFitsEveryBackend(t *testing.T) {
	const most = ^uint64(0)
	for _, f := range []frame{
		{kind: frameEager, body: make([]byte, MaxEager)},
		{kind: frameNotify, inset: make([]byte, maxNotify)},
		{kind: frameHello, inset: make([]byte, MaxName), body: make([]byte, MaxHello)},
	} {
		f.receipt, f.data, f.number, f.code = receipt{most, most}, most, most, most
		if n := len(f.marshal()); n > transport.MaxMessage {
			t.Errorf("a frame of kind %d has %d bytes", f.kind, n)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, golden := range goldenFrames {
		f.Add(unhex(golden.hex))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var first, second frame
		if first.parse(b) && (!second.parse(first.marshal()) || !reflect.DeepEqual(first, second)) {
			t.Fatalf("%x reads as %+v, which reads back as %+v", b, first, second)
		}
		for ; first.kind == frameEager && len(b) > 0; b = b[:len(b)-1] {
			slow, quick := frame{}, frame{kind: frameEager}
			quick.receipt, quick.tag, quick.data, quick.body = parseEager(b)
			if ok := slow.parse(b); ok != (quick.body != nil) || ok && !reflect.DeepEqual(slow, quick) {
				t.Fatalf("%x reads as %+v, and by the short cut as %+v", b, slow, quick)
			}
		}
	})
}

// FuzzPeer feeds arbitrary frames, each after its length, to a connection that has
// one of everything pending.
func FuzzPeer(f *testing.F) {
	var all []byte
	for _, golden := range goldenFrames[3:] {
		b := unhex(golden.hex)
		f.Add(append([]byte{byte(len(b))}, b...))
		if golden.frame.messages == 0 {
			all = append(append(all, byte(len(b))), b...)
		}
	}
	f.Add(all)
	f.Fuzz(func(t *testing.T, script []byte) {
		w := newWorld(t)
		e := w.open(Config{Budget: MinBudget})
		raw := w.rawDial(e)
		w.say(raw, plainHello)
		p, _ := e.root.Accept()
		_, key := w.share(e, 8)
		var ops []*Op
		for _, r := range []Request{
			{Kind: Recv, Tag: 7, Buf: make([]byte, 4)}, {Kind: Claim, Ignore: 1}, {Kind: Recv, Peer: p, Ignore: ^uint64(0)},
			{Kind: Send, Peer: p, Sync: true}, {Kind: Flush, Peer: p}, {Kind: WriteNotify, Peer: p, Key: key},
			{Kind: Send, Peer: p},
		} {
			ops = append(ops, post(e, r))
		}
		for len(script) > 1 && !raw.ended {
			n := min(max(1, int(script[0])), len(script)-1)
			raw.conn.Send(script[1:1+n], nil)
			script = script[1+n:]
			w.say(raw)
			w.audit(e)
		}
		w.must(raw.device.Close())
		w.closeAll()
		for _, op := range ops {
			if op.Pending() {
				t.Fatalf("an operation still waits for %s", op.Waiting())
			}
		}
	})
}

func TestSizeClassesWasteAtMostAnEighth(t *testing.T) {
	sizes := map[int]int{}
	for n := range MaxEager + 1 {
		class, size := sizeClass(n)
		if known, seen := sizes[class]; size < n || size > max(64, n+n/8) || class >= len(messagePools) || seen && known != size {
			t.Fatalf("%d bytes get class %d of %d bytes", n, class, size)
		}
		sizes[class] = size
	}
}
