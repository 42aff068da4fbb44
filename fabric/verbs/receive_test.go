//go:build verbs && linux && cgo

package verbs

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
)

// A model of a device takes buffers in order, fills them slowly, and loses the
// one that a dying link holds. The receiveQueue must get those back, and no others.
func TestLostReceiveBuffersAreReclaimed(t *testing.T) {
	const depth, links = 16, 4
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		a := &adapter{links: map[uint32]*link{}}
		in := &a.receives
		in.memory.Free = slices.Repeat([]buffer{{bytes: make([]byte, largeSize)}}, depth)
		in.sequences, in.nextSequence = make([]uint64, depth), 1
		for index := range depth {
			in.recycle(index)
		}
		for number := range uint32(links) {
			a.links[number] = &link{established: true}
		}

		var posted []uint64
		filling, lost := map[uint32]uint64{}, 0
		for step := range 20000 {
			for _, w := range in.takeIdle() {
				same := func(id uint64) bool { return uint8(id) == uint8(w.ID) }
				for _, id := range filling {
					if same(id) {
						t.Fatalf("seed %d: a buffer was posted while a link fills it", seed)
					}
				}
				if slices.ContainsFunc(posted, same) {
					t.Fatalf("seed %d: a buffer was posted twice", seed)
				}
				posted = append(posted, w.ID)
			}
			number := random.Uint32N(links)
			switch id, busy := filling[number]; {
			case !busy && len(posted) == 0:
				t.Fatalf("seed %d: no buffer is left after losing %d", seed, lost)
			case !busy:
				filling[number], posted = posted[0], posted[1:]
			case number == 0 && random.IntN(20) > 0: // a slow link
			case step%101 == 0:
				delete(filling, number)
				a.links[number] = &link{established: true, lastSequence: in.lastSequence}
				lost++
			default:
				delete(filling, number)
				a.received(completion{ibv.Completion{ID: id}, a.links[number]})
			}
		}
		if lost < 2*depth {
			t.Fatalf("seed %d: only %d buffers were lost", seed, lost)
		}
	}
}

type frameRecorder struct {
	rdma.LinkEvents
	frames []string
}

func (r *frameRecorder) Frame(frame []byte) { r.frames = append(r.frames, string(frame)) }

func TestMalformedPacketEndsItsLink(t *testing.T) {
	for _, tail := range []string{"\x01", "\x01\x00", "\x00\x00x", "\x02\x00x", "\xff\xffx"} {
		events := new(frameRecorder)
		l := &link{device: new(device), events: events, established: true}
		l.deliver([]byte("\x02\x00hi" + tail))
		wantFault(t, l.failure, transport.ErrPeerLost, "malformed")
		if !slices.Equal(events.frames, []string{"hi"}) {
			t.Errorf("with the tail %q, got the frames %q", tail, events.frames)
		}
	}
}
