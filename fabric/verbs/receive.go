//go:build verbs && linux && cgo

package verbs

import (
	"encoding/binary"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
)

// The ID of a receive is receiveBit, its turn, and the index of its buffer.
const (
	receiveBit = 1 << 63
	indexBits  = 8
	_          = uint(1<<indexBits - wantedReceiveDepth)
)

// inbox is an adapter's shared receive queue and its buffers.
//
// A queue pair that ends in mid-packet may take a buffer with it, and no
// completion says which. But a device hands buffers out in the order of their
// posting, their turn, and each link fills them one after the other. So once
// every link has filled a later turn, which keepalives see to, an unreported
// buffer is known to be lost and is posted again.
type inbox struct {
	memory block
	srq    *ibv.SRQ // nil while there is no link

	turns    []uint64   // of each buffer; 0 if the device does not have it
	idle     []ibv.Work // the buffers to post again
	nextTurn uint64
	lastTurn uint64 // the highest that has completed
	audit    uint64 // the turn after which to look for lost buffers
}

func (in *inbox) open(domain *ibv.Domain, depth int) (err error) {
	in.turns, in.nextTurn = make([]uint64, depth), 1
	in.memory, err = newBlock(domain, depth*largeSize)
	return err
}

func (in *inbox) buffer(index int) buffer { return in.memory.cut(index, largeSize) }

// start makes the queue for the first link.
func (in *inbox) start(domain *ibv.Domain) (err error) {
	if in.srq != nil {
		return nil
	}
	if in.srq, err = domain.NewSRQ(len(in.turns)); err != nil {
		return err
	}
	for index := range in.turns {
		in.recycle(index)
	}
	return in.refill()
}

// stop follows the last link, and gets every buffer back however it was lost.
func (in *inbox) stop() {
	if in.srq != nil {
		in.srq.Close()
	}
	in.srq, in.idle = nil, in.idle[:0]
	clear(in.turns)
}

func (in *inbox) close() {
	in.stop()
	in.memory.close()
}

func (in *inbox) recycle(index int) {
	w := ibv.Work{ID: uint64(index)}
	in.buffer(index).describe(&w, largeSize)
	in.turns[index] = 0
	in.idle = append(in.idle, w)
}

// refill posts the idle buffers once they are worth a call.
func (in *inbox) refill() error {
	if len(in.idle) < len(in.turns)/leastReceiveDepth {
		return nil
	}
	return in.srq.Post(in.takeIdle())
}

// takeIdle gives each idle buffer its turn.
func (in *inbox) takeIdle() []ibv.Work {
	work := in.idle
	in.idle = in.idle[:0]
	for i := range work {
		in.turns[work[i].ID] = in.nextTurn
		work[i].ID |= receiveBit | in.nextTurn<<indexBits
		in.nextTurn++
	}
	return work
}

// received delivers a packet and recycles its buffer.
func (a *adapter) received(c completion) {
	in := &a.inbox
	index, turn := int(c.ID%(1<<indexBits)), c.ID&^receiveBit>>indexBits
	if in.turns[index] != turn {
		return // a closed link's, and since taken back
	}
	in.recycle(index) // only Transmit posts it, so it is ours until then
	in.lastTurn = max(in.lastTurn, turn)
	if l := c.link; l != nil && !l.closed {
		l.lastTurn = turn
		if c.Status == ibv.Success {
			l.deliver(in.buffer(index).bytes[:c.Length])
		} else {
			l.fail(explainStatus(l.remote, a.name, c.Status))
		}
	}
	if turn > in.audit {
		in.audit = turn + uint64(len(in.turns))/4
		a.reclaim()
	}
}

// reclaim recycles the buffers that no link can still be filling.
func (a *adapter) reclaim() {
	in := &a.inbox
	var horizon uint64
	for index, turn := range in.turns {
		if turn == 0 || turn+uint64(len(in.turns)) > in.lastTurn {
			continue
		}
		if horizon == 0 {
			horizon = in.lastTurn
			for _, l := range a.links {
				horizon = min(horizon, max(l.lastTurn, 1))
			}
		}
		if turn < horizon {
			in.recycle(index)
		}
	}
}

func (l *link) deliver(packet []byte) {
	if l.dialling {
		return // its greeting was refused
	}
	l.ready()
	for len(packet) > 0 && !l.closed {
		var size int
		if len(packet) > prefixSize {
			size = int(binary.LittleEndian.Uint16(packet))
		}
		if size == 0 || prefixSize+size > len(packet) {
			l.fail(transport.Faultf(transport.ErrPeerLost, "%s sent a malformed packet", l.remote))
			return
		}
		frame := packet[prefixSize : prefixSize+size]
		packet = packet[prefixSize+size:]
		l.events.Frame(frame)
	}
}
