//go:build ofi && linux && cgo

package ofi

import (
	"bytes"
	"encoding/hex"
	"math/rand/v2"
	"net"
	"reflect"
	"slices"
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
)

func TestGoldenBytes(t *testing.T) {
	g := greeting{version: 1, verdict: wrongCookie, flags: flagDoorbell | flagCookie, cookie: 0x0c0b0a09, id: 0x0807060504030201, title: "gni", name: []byte{0xaa, 0xbb}}
	back, err := readGreeting(bytes.NewReader(g.encode()))
	if got := hex.EncodeToString(g.encode()); got != "786661622d6f6669"+"0103030302"+"0102030405060708"+"090a0b0c"+"676e69aabb" || err != nil || !reflect.DeepEqual(back, g) {
		t.Errorf("the greeting is %s, and back %+v, %v", got, back, err)
	}
	h, b := header{0x0807060504030201, packetEcho, 0x1211, 0x2221}, make([]byte, headerSize)
	if h.put(b); hex.EncodeToString(b) != "01020304050607080411122122" || parseHeader(b) != h {
		t.Errorf("the header is %x", b)
	}
}

func TestSlotClasses(t *testing.T) {
	for size := range maxTransfer + 1 {
		class := classOf(size)
		if room := smallestSlot << (2 * class); class >= slotClasses || room < size || class > 0 && room/4 >= size {
			t.Fatalf("%d bytes get a slot of %d", size, room)
		}
	}
}

// receiver is a link that only receives, and its events.
type receiver struct {
	rdma.LinkEvents
	*link
	frames [][]byte
}

func newReceiver() *receiver {
	d := &device{profile: &profile{}, links: map[uint64]*link{}, drops: map[string]uint64{}}
	r := &receiver{link: &link{d: d, peer: &address{links: 2}, closeConn: func() {}}}
	r.ev, r.conn, d.links[0] = r, bootstrapConn{new(net.TCPConn)}, r.link
	return r
}

func (r *receiver) Frame(b []byte) { r.frames = append(r.frames, slices.Clone(b)) }
func (r *receiver) Failed(error)   { r.Close() }

func TestFramesSurviveAnyCutsAndOrder(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		var frames, payloads [][]byte
		var all []byte
		for i := range 50 {
			frames = append(frames, bytes.Repeat([]byte{byte(i)}, []int{1, 2, 300, rdma.MaxFrame}[random.IntN(4)]))
			all = append(le.AppendUint16(all, uint16(len(frames[i]))), frames[i]...)
		}
		for len(all) > 0 {
			n := min(len(all), []int{1, 2, 3, 301, maxPayload}[random.IntN(5)])
			payloads, all = append(payloads, all[:n]), all[n:]
		}
		r := newReceiver()
		r.awaits = 1<<16 - 20 // so that the numbers wrap
		for batch := range slices.Chunk(payloads, window) {
			first := r.awaits
			for _, i := range random.Perm(len(batch)) {
				r.receive(header{kind: packetData, number: first + uint16(i)}, batch[i])
			}
		}
		if !reflect.DeepEqual(r.frames, frames) || len(r.early)+len(r.partial) > 0 {
			t.Fatalf("seed %d: %d frames came of %d, or not as sent", seed, len(r.frames), len(frames))
		}
	}
}

func FuzzPackets(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x00\x00\x00\x00\x00\x01\x01\x00\x00\x00b"), []byte("\x00\x00\x00\x00\x00\x00\x00\x00\x01\x00\x00\x00\x00\x02\x00a"))
	f.Add((&greeting{title: "gni"}).encode(), []byte("\x00\x00\x00\x00\x00\x00\x00\x00\x01\x00\x00\x00\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		if g, err := readGreeting(bytes.NewReader(first)); err == nil && !bytes.HasPrefix(first, g.encode()) {
			t.Fatalf("%x is encoded again as %x", first, g.encode())
		}
		r := newReceiver()
		r.d.receive(first, nil)
		r.d.receive(second, nil)
		for _, frame := range r.frames {
			if len(frame) == 0 || len(frame) > rdma.MaxFrame {
				t.Fatalf("a frame of %d bytes", len(frame))
			}
		}
		if r.acked != 0 {
			t.Fatal("a packet that was never sent is acknowledged")
		}
	})
}
