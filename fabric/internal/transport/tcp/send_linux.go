package tcp

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

const (
	// maxBatch is how many chunks share a system call.
	maxBatch = 8
	// longBatch costs the kernel an eighth less than its chunks would one by one. But it would
	// keep them from other subflows, and a receiver from decrypting meanwhile.
	longBatch = 4 * transport.MaxChunk
)

// sender writes one batch of chunks at a time.
type sender struct {
	task
	used bool // it has taken a chunk

	chunks  [maxBatch]transport.Chunk
	headers [maxBatch][headerSize]byte
	count   int
	// sealed says that rest holds the batch, with its checksums or encrypted.
	sealed  bool
	buffers [][]byte // the room for rest
}

func (s *sender) retry() {
	if s.possible {
		s.schedule()
	}
}

func (s *sender) prepare() bool {
	b := s.f.bulk
	if s.count > 0 || !s.f.mayCarry() {
		return !s.f.closed
	}
	size, enough := 0, transport.MaxChunk
	if len(b.subflows) == 1 && s.protection.cipher == nil {
		enough = longBatch
	}
	for ; s.count < maxBatch && size < min(enough, s.most) && b.events.Fill(&s.chunks[s.count]); s.count++ {
		size += s.chunks[s.count].Length
	}
	if size > 0 {
		s.used = true
		b.traffic.SentTCP += uint64(s.count)
		b.t.traffic.SentTCP += uint64(s.count)
	}
	return size > 0
}

func (s *sender) Run() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.moved = 0; s.f.closed || s.errno != 0 {
		return
	}
	if !s.sealed {
		s.seal()
	}
	s.vector.add(s.most, s.rest...)
	s.moved, s.exhausted, s.errno = s.vector.transfer(unix.SYS_SENDMSG, s.f.fd)
	s.rest = skip(s.rest, s.moved)
}

// seal fills rest. A chunk whose memory faults, or has been revoked, goes without its data.
func (s *sender) seal() {
	g := &s.protection
	rest, sealed := s.buffers[:0], []byte(nil)
	for i := range s.chunks[:s.count] {
		c := &s.chunks[i]
		var h header
		if g.next(); g.cipher == nil {
			h.missing = len(c.Data) == 0 || region.OK != region.Guard(func() { h.sum = checksum(0, c.Length, c.Data...) })
			g.putHeader(s.headers[i][:], c, h)
			if rest = append(rest, s.headers[i][:]); !h.missing {
				rest = append(rest, c.Data...)
			}
			continue
		}
		at := len(sealed)
		sealed = s.takeSpare()[:at+headerSize]
		h.missing = len(c.Data) == 0 || region.OK != region.Guard(func() {
			data := c.Data[0]
			if len(c.Data) > 1 {
				data = join(sealed[len(sealed):], c.Data)
			}
			sealed = g.cipher.Seal(sealed, g.nonceFor(1), data, nil)
		})
		g.putHeader(sealed[at:], c, h)
		rest = append(rest[:0], sealed)
	}
	s.buffers, s.rest, s.sealed = rest, rest, true
}

func join(b []byte, runs [][]byte) []byte {
	for _, run := range runs {
		b = append(b, run...)
	}
	return b
}

func (s *sender) Finish() {
	if !s.finish() {
		return
	}
	if s.f.watch(); len(s.rest) == 0 {
		for i := range s.chunks[:s.count] {
			forget(&s.chunks[i])
		}
		s.count, s.sealed = 0, false
		s.freeSpare()
	}
	s.retry()
	s.f.bulk.Demand(s.moved)
}

// revoke drops the data of owner's chunks, or copies it if their headers may have left.
func (s *sender) revoke(owner any) {
	for i := range s.chunks[:s.count] {
		c := &s.chunks[i]
		if !slices.Contains(c.Owners, owner) {
			continue
		}
		s.mu.Lock()
		if forget(c); s.sealed && s.spare == nil && len(s.rest) > 0 {
			var copied []byte
			if region.Guard(func() { copied = join(s.takeSpare(), s.rest) }) != region.OK {
				s.errno = unix.EFAULT
				s.schedule()
			}
			clear(s.rest)
			s.rest = append(s.rest[:0], copied)
		}
		s.mu.Unlock()
	}
}
