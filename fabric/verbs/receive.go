//go:build verbs && linux && cgo

package verbs

import (
	"encoding/binary"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
)

// The ID of a receive is receiveBit, its sequence number, and the index of its buffer.
const (
	receiveBit = 1 << 63
	indexBits  = 8
	_          = uint(1<<indexBits - wantedReceiveDepth)
)

// receiveQueue is an adapter's shared receive queue and its buffers.
//
// A queue pair that ends in mid-packet may take a buffer with it, and no
// completion says which. But a device hands buffers out in the order of their
// posting, and each link fills them one after the other. So once
// every link has filled a later one, which keepalives see to, an unreported
// buffer is known to be lost and is posted again.
type receiveQueue struct {
	memory pool     // stays full: Free is indexed
	srq    *ibv.SRQ // nil from the last link's end until the next

	sequences    []uint64   // of each buffer; 0 if the device does not have it
	idle         []ibv.Work // the buffers to post again
	nextSequence uint64
	lastSequence uint64 // the highest that has completed
	audit        uint64 // the sequence after which to look for lost buffers
}

func (in *receiveQueue) open(a *adapter, depth int) (err error) {
	in.sequences, in.nextSequence = make([]uint64, depth), 1
	in.memory, err = a.newPool(largeSize, depth, 0)
	return err
}

func (in *receiveQueue) buffer(index int) buffer { return in.memory.Free[index] }

// start makes the queue, if there is none.
func (in *receiveQueue) start(domain *ibv.Domain) (err error) {
	if in.srq != nil {
		return nil
	}
	if in.srq, err = newSRQ(domain, len(in.sequences)); err != nil {
		return err
	}
	for index := range in.sequences {
		in.recycle(index)
	}
	return in.refill()
}

// stop follows the last link, and gets every buffer back however it was lost.
func (in *receiveQueue) stop() {
	if in.srq != nil {
		in.srq.Close()
	}
	in.srq, in.idle = nil, in.idle[:0]
	clear(in.sequences)
}

func (in *receiveQueue) recycle(index int) {
	w := ibv.Work{ID: uint64(index)}
	in.buffer(index).describe(&w, largeSize)
	in.sequences[index] = 0
	in.idle = append(in.idle, w)
}

// refill posts the idle buffers once they are worth a call.
func (in *receiveQueue) refill() error {
	if len(in.idle) < len(in.sequences)/leastReceiveDepth {
		return nil
	}
	return in.srq.Post(in.takeIdle())
}

// takeIdle gives each idle buffer its sequence number.
func (in *receiveQueue) takeIdle() []ibv.Work {
	work := in.idle
	in.idle = in.idle[:0]
	for i := range work {
		in.sequences[work[i].ID] = in.nextSequence
		work[i].ID |= receiveBit | in.nextSequence<<indexBits
		in.nextSequence++
	}
	return work
}

// received delivers a packet and recycles its buffer.
func (a *adapter) received(c completion) {
	in := &a.receives
	index, sequence := int(c.ID%(1<<indexBits)), c.ID&^receiveBit>>indexBits
	if in.sequences[index] != sequence {
		return // a closed link's, and since taken back
	}
	in.recycle(index) // only Flush posts it, so it is ours until then
	in.lastSequence = max(in.lastSequence, sequence)
	if l := c.link; l != nil && !l.closed {
		l.lastSequence = sequence
		if c.Status == ibv.Success {
			l.deliver(in.buffer(index).bytes[:c.Length])
		} else {
			l.fail(explainStatus(l.remote, a.name, c.Status))
		}
	}
	if sequence > in.audit {
		in.audit = sequence + uint64(len(in.sequences))/4
		a.reclaim()
	}
}

// reclaim recycles the buffers that no link can still be filling.
func (a *adapter) reclaim() {
	in := &a.receives
	var horizon uint64
	for index, sequence := range in.sequences {
		if sequence == 0 || sequence+uint64(len(in.sequences)) > in.lastSequence {
			continue
		}
		if horizon == 0 {
			horizon = in.lastSequence
			for _, l := range a.links {
				horizon = min(horizon, max(l.lastSequence, 1))
			}
		}
		if sequence < horizon {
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
			l.fail(transport.Faultf(transport.LostProtocol, "%s sent a malformed packet", l.remote))
			return
		}
		frame := packet[prefixSize : prefixSize+size]
		packet = packet[prefixSize+size:]
		l.events.Frame(frame)
	}
}
