package tcp

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// receiver reads one chunk at a time, and with its end the header of the next.
type receiver struct {
	task
	next [headerSize]byte
	have int

	// waiting says that header is checked, and that the engine could not place it yet.
	waiting bool
	header  header
	chunk   transport.Chunk
	// reading says that the chunk has begun, of which left bytes have yet to come. The engine
	// wants to hear of it if wanted.
	reading, wanted, intact bool
	left                    int
	sum                     uint32
	buffers                 [][]byte // the room for rest

	// reported is the count of read bytes that the peer was last told, by notice.
	reported uint64
	notice   [countSize]byte
}

func (r *receiver) retry() {
	if r.waiting {
		r.schedule()
	}
}

func (r *receiver) prepare() bool {
	if r.have == headerSize && !r.reading {
		header, ok := r.protection.parseHeader(&r.next, &r.chunk)
		if !ok {
			r.f.t.drops["tcp_bad_header"]++
			r.f.retire(reason{kind: corrupt})
			return false
		}
		r.header, r.have, r.waiting = header, 0, true
	}
	if r.waiting {
		r.begin()
	}
	return r.possible && !r.waiting && !r.f.closed
}

// begin asks the engine where the chunk goes.
func (r *receiver) begin() {
	c, h := &r.chunk, &r.header
	if !r.f.bulk.events.Place(c) || r.f.closed {
		return
	}
	r.waiting, r.wanted, r.intact, r.left, r.sum = false, len(c.Data) > 0, !h.missing, c.Length, 0
	switch {
	case h.missing:
		r.left = 0
		r.end()
		return
	case r.protection.cipher != nil:
		r.left += tagSize
		fallthrough
	case !r.wanted:
		r.divert()
	default:
		r.buffers = append(r.buffers[:0], c.Data...)
		r.rest = r.buffers
	}
	r.reading = true
}

// divert has what is left of the chunk read into the spare buffer.
func (r *receiver) divert() {
	clear(r.buffers)
	r.buffers = append(r.buffers[:0], r.takeSpare()[:r.left])
	r.rest = r.buffers
}

func (r *receiver) Run() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.moved = 0; r.f.closed {
		return
	}
	r.vector.add(r.most, r.rest...)
	r.vector.add(r.most, r.next[r.have:])
	r.moved, r.exhausted, r.errno = r.vector.transfer(unix.SYS_RECVMSG, r.f.fd)
	n := min(r.moved, r.left)
	r.have, r.left = r.have+r.moved-n, r.left-n
	switch {
	case r.spare != nil:
		if r.rest = skip(r.rest, n); r.left == 0 && r.wanted && r.intact {
			r.intact = r.decrypt()
		}
	case r.errno == unix.EFAULT || region.Guard(func() { r.sum = checksum(r.sum, n, r.rest...) }) != region.OK:
		r.errno, r.intact = 0, false
		r.divert()
	default:
		r.rest, r.intact = skip(r.rest, n), r.left > 0 || r.sum == r.header.sum
	}
}

// decrypt places a chunk only once it is known to be the peer's.
func (r *receiver) decrypt() bool {
	g := &r.protection
	data, err := g.cipher.Open(r.spare[:0], g.nonceFor(1), r.spare[:r.chunk.Length+tagSize], nil)
	return err == nil && region.OK == region.Guard(func() {
		for _, run := range r.chunk.Data {
			data = data[copy(run, data):]
		}
	})
}

func (r *receiver) Finish() {
	if !r.finish() {
		return
	}
	if r.reading && r.left == 0 {
		r.end()
	}
	if r.possible || r.have == headerSize {
		r.schedule()
	}
	r.f.bulk.Demand(r.moved)
}

func (r *receiver) end() {
	b := r.f.bulk
	b.traffic.ReceivedTCP++
	b.t.traffic.ReceivedTCP++
	if r.wanted && !r.intact && !r.header.missing && len(r.chunk.Data) > 0 {
		b.t.drops["tcp_bad_chunk"]++
	}
	forget(&r.chunk)
	r.reading, r.rest = false, nil
	if r.total-r.reported >= reportReadEvery && b.events.TryTell(appendCount(r.notice[:0], noticeRead, r.f.number, r.total)) {
		r.reported = r.total
	}
	if r.freeSpare(); r.wanted {
		r.wanted = false
		b.events.Placed(&r.chunk, r.intact)
	}
}

func (r *receiver) revoke(owner any) {
	if slices.Contains(r.chunk.Owners, owner) {
		r.mu.Lock()
		defer r.mu.Unlock()
		if forget(&r.chunk); r.reading {
			r.intact = false
			r.divert()
		}
	}
}
