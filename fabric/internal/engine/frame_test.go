package engine

import (
	"bytes"
	"encoding/hex"
	"reflect"
	"slices"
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
	{"01 00 0500 02 6462 6869", frame{kind: frameHello, inset: []byte("db"), body: []byte("hi")}},
	{"02 00 0200 6f6b", frame{kind: frameWelcome, body: []byte("ok")}},
	{"03 00 0400 02 02 6e6f", frame{kind: frameReject, code: rejectedLimit, inset: []byte("no")}},
	{"05 00 0a00 0700000000000000 6869", frame{kind: frameMessage, tag: 7, body: []byte("hi")}},
	{"85 00 1100 0700000000000000 0900000000000000 21", frame{kind: frameMessage, tag: 7, data: 9, body: []byte("!")}},
	{"06 00 2100 0700000000000000" + goldenRefHex + "08 02 abcd 21", frame{kind: frameNotify, tag: 7, offset: 8, ref: goldenRef, inset: []byte{0xab, 0xcd}, body: []byte("!")}},
	{"07 00 0100 02", frame{kind: framePlaced, code: uint64(region.Denied)}},
	{"08 00 2000 0700000000000000 808040 02" + goldenRefHex, frame{kind: frameRendezvous, tag: 7, number: 1 << 20, code: offerPushed, ref: goldenRef}},
	{"1d 00 0100 03", frame{kind: frameDropped, number: 3}},
	{"1e 00 0100 01", frame{kind: frameBulk, body: []byte{1}}},
	{"1b 00 1900 06 00 01" + goldenRefHex + "08 40", frame{kind: frameWriteList, slot: 6, code: 1, body: appendExtent(nil, &goldenRef, 8, 64)}},
	{"1c 00 1900 07 20 00" + goldenRefHex + "08 40", frame{kind: frameReadList, slot: 7, number: 32, body: appendExtent(nil, &goldenRef, 8, 64)}},
	{"09 00 0200 03 01", frame{kind: frameTaken, number: 3, code: takenFailed}},
	{"0a 00 0100 03", frame{kind: frameWithdraw, number: 3}},
	{"0b 00 0100 01", frame{kind: frameFlush, number: 1}},
	{"0c 00 0100 01", frame{kind: frameFlushed, number: 1}},
	{"0d 00 0500 80808001 02", frame{kind: frameCredit, number: 2 << 20, code: 2}},
	{"0e 00 0200 8003", frame{kind: frameStarved, number: 384}},
	{"0f 00 0300 03 e807", frame{kind: frameFull, number: 3, code: 1000}},
	{"10 00 0200 8020", frame{kind: frameRecall, number: 4096}},
	{"11 00 0100 7f", frame{kind: frameRelease, number: 127}},
	{"12 00 1900 03 02" + goldenRefHex + "08 abcd", frame{kind: frameWrite, slot: 3, number: 2, ref: goldenRef, offset: 8, body: []byte{0xab, 0xcd}}},
	{"12 00 1700 00 40" + goldenRefHex + "08", frame{kind: frameWrite, number: 64, ref: goldenRef, offset: 8}},
	{"18 00 0200 abcd", frame{kind: frameWriteData, body: []byte{0xab, 0xcd}}},
	{"13 00 1800 04 8020" + goldenRefHex + "08", frame{kind: frameRead, slot: 4, number: 4096, ref: goldenRef, offset: 8}},
	{"14 00 1700 05 01" + goldenRefHex + "08", frame{kind: frameFetchAdd, slot: 5, number: 1, ref: goldenRef, offset: 8}},
	{"15 00 1800 ff 02 03" + goldenRefHex + "08", frame{kind: frameCompareSwap, slot: 255, number: 2, code: 3, ref: goldenRef, offset: 8}},
	{"19 00 0200 abcd", frame{kind: frameReadData, body: []byte{0xab, 0xcd}}},
	{"16 00 0500 00 00 00 abcd", frame{kind: frameDone, body: []byte{0xab, 0xcd}}},
	{"16 00 0300 01 03 05", frame{kind: frameDone, slot: 1, number: donePlaced | doneSkipped, code: uint64(region.Faulted)}},
	{"17 00 0100 00", frame{kind: frameCancel}},
	{"1f 00 0400 02 01 40 08", frame{kind: frameServed, body: []byte{2, 1, 64, 8}}},
	{"04 00 0000", frame{kind: frameClose}},
}

func unhex(s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

func (f *frame) marshal() []byte {
	return append(finishHead(f.appendHead(nil), 0, len(f.body)), f.body...)
}

// unmarshal reads a header and all that follows it. An empty body is nil.
func (f *frame) unmarshal(b []byte) bool {
	ok := len(b) >= headerSize && f.parse(parseHeader(b), b[headerSize:])
	if len(f.body) == 0 {
		f.body = nil
	}
	return ok
}

func TestGoldenFrames(t *testing.T) {
	for _, golden := range goldenFrames {
		want := unhex(golden.hex)
		if got := golden.frame.marshal(); !bytes.Equal(got, want) {
			t.Errorf("wrote %x, want %x", got, want)
		}
		var f frame
		if !f.unmarshal(want) || !reflect.DeepEqual(f, golden.frame) {
			t.Errorf("read %x as %+v", want, f)
		}
		for n := range len(want) - len(f.body) {
			if new(frame).unmarshal(want[:n]) {
				t.Errorf("%x was taken for a whole frame", want[:n])
			}
		}
	}
	want := parseHeader([]byte{0x85, 7, 0x10, 0x02})
	if got := parseHeader(finishHead(appendTag(nil, frameMessage, 1, 2), 7, 0x200)); got != want || got.arrived() != 7 || got.length() != 0x210 {
		t.Errorf("wrote the header %x, want %x", got, want)
	}
}

func TestLongestFrameFitsEveryTransport(t *testing.T) {
	const most = ^uint64(0)
	for _, c := range []struct {
		frame
		limit int
	}{
		{frame{kind: frameMessage, body: make([]byte, MaxEager)}, transport.MaxFrame},
		{frame{kind: frameNotify, inset: make([]byte, maxNotify)}, transport.MaxFrame},
		{frame{kind: frameHello, inset: make([]byte, MaxName), body: make([]byte, MaxHello)}, maxControl},
		{frame{kind: frameReject, inset: make([]byte, MaxHello)}, maxControl},
		{frame{kind: frameWrite, body: make([]byte, maxInline)}, maxControl},
	} {
		c.data, c.number, c.code, c.offset = most, most, most, most
		if n := len(c.marshal()); n > c.limit {
			t.Errorf("a frame of kind %d has %d bytes", c.kind, n)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, golden := range goldenFrames {
		f.Add(unhex(golden.hex))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var first, second frame
		if first.unmarshal(b) && (!second.unmarshal(first.marshal()) || !reflect.DeepEqual(first, second)) {
			t.Fatalf("%x reads as %+v, which reads back as %+v", b, first, second)
		}
	})
}

// FuzzPeer feeds a stream to a connection that has one of everything pending, or is
// not admitted yet. Each byte of cuts takes so many bytes of the stream, or from 0xC0
// on skips some. goldenRef stands for the key of one region, and no other key is known.
func FuzzPeer(f *testing.F) {
	const silent, admitted = 0, 2 // and between them, greeted
	var all []byte
	for i, golden := range goldenFrames {
		b := unhex(golden.hex)
		for stage := range uint8(3) {
			f.Add(stage, uint8(i), b, []byte{3, 2})
		}
		if i >= 3 {
			all = append(all, b...)
		}
	}
	f.Add(uint8(admitted), uint8(plain), all, []byte{1, 50, 7})
	f.Add(uint8(admitted), uint8(lending), unhex("12 00 1700 00 40"+goldenRefHex+"08 18 00 4000 abcd"), []byte{33, 0xC9})
	f.Add(uint8(admitted), uint8(plain), unhex("19 00 0400 abcd"), []byte{6, 0xC9})
	f.Fuzz(func(t *testing.T, stage, how uint8, stream, cuts []byte) {
		w := newWorld(t)
		w.mode, stage = mode(how%3), stage%3
		e := w.open(Config{Budget: MinBudget})
		known, key := w.share(e, 8<<10)
		hidden, err := e.Register(make([]byte, 8<<10), region.Read|region.Write|region.Atomic, nil)
		w.must(err)
		ref, _, _ := key.Parts()
		if stage != admitted {
			e.root.OnAdmit = func(*Peer) {}
		}
		raw := w.rawDial(e)
		p := (*Peer)(w.accepted.(*events))
		if stage != silent {
			w.say(raw, plainCredit, plainHello)
		}
		var ops []*Op
		for _, r := range []Request{
			{Kind: Recv, Tag: 7, Buf: make([]byte, 4)}, {Kind: Claim, Ignore: 1}, {Kind: Recv, Peer: p, Ignore: anyTag},
			{Kind: Send, Peer: p, Sync: true}, {Kind: Flush, Peer: p}, {Kind: WriteNotify, Peer: p, Key: key},
			{Kind: Read, Peer: p, Key: key, Buf: make([]byte, 4)}, {Kind: Write, Peer: p, Key: key, Buf: make([]byte, 2<<10)},
			{Kind: FetchAdd, Peer: p, Key: key}, {Kind: Send, Peer: p},
		} {
			ops = append(ops, post(e, r))
		}
		stream = bytes.ReplaceAll(stream, unhex(goldenRefHex), append(le.AppendUint32(nil, ref.ID), ref.Token[:]...))
		for _, cut := range cuts {
			switch n := min(int(cut), len(stream)); {
			case p.hungUp:
			case cut >= 0xC0:
				w.accepted.Skipped(1+int(cut>>3&7), region.BadKey+region.Verdict(cut&7))
			default:
				w.accepted.Received(stream[:n])
				stream = stream[n:]
			}
			w.say(raw)
			w.audit(e)
		}
		if !p.hungUp {
			w.accepted.Received(stream)
		}
		w.say(raw)
		w.audit(e)
		if slices.Max(hidden.Bytes) != 0 || hidden.Reached {
			t.Fatal("a region was touched without its key")
		}
		if hits := e.regions.Hits(); stage != admitted && (hits > 0 || slices.Max(known) != 0 || p.counts.Received > 0) {
			t.Fatalf("before Admit, %d accesses and %d messages were taken", hits, p.counts.Received)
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
