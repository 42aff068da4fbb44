package tcp

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

const (
	// maxBatch is how many chunks are sent together.
	maxBatch = 8
	// longBatch costs an eighth less than its chunks would one by one. But it would keep
	// them from other subflows, and an idle receiver waiting.
	longBatch = 2 * transport.MaxChunk
)

// sender writes one batch of chunks at a time.
type sender struct {
	task
	used       bool // it has taken a chunk
	backlogged bool // the last batch was full

	chunks  [maxBatch]transport.Chunk
	headers [maxBatch][headerSize]byte
	count   int
	// sealed says that rest holds the batch, with its checksums or encrypted.
	sealed  bool
	buffers [][]byte // the room for rest

	staging    *staging // or nil
	stagingErr error    // why that could not be made
	// staged is the batch's place in that, or nil.
	staged []byte
	// read is the count of bytes that the peer last reported.
	read uint64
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
	if s.backlogged && len(b.subflows) == 1 {
		enough = longBatch
	}
	for ; s.count < maxBatch && size < min(enough, s.most) && b.events.Fill(&s.chunks[s.count]); s.count++ {
		size += s.chunks[s.count].Length
	}
	if s.backlogged && size >= minStaged { // A first batch arrives sooner by sendmsg.
		s.stage()
	}
	if s.backlogged = size >= enough; size > 0 {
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
	if s.staged != nil {
		s.moved, s.exhausted, s.errno = s.staging.send(s.f.fd, s.rest[0][:min(len(s.rest[0]), s.most)])
	} else {
		s.vector.add(s.most, s.rest...)
		s.moved, s.exhausted, s.errno = s.vector.transfer(unix.SYS_SENDMSG, s.f.fd)
	}
	s.rest = skip(s.rest, s.moved)
}

// seal fills rest. A chunk whose memory faults, or has been revoked, goes without its data.
func (s *sender) seal() {
	g := &s.protection
	rest, out := s.buffers[:0], s.staged
	if out == nil && g.cipher != nil {
		out = s.takeSpare()
	}
	for i := range s.chunks[:s.count] {
		c, head, at := &s.chunks[i], s.headers[i][:], len(out)
		if out != nil {
			out = out[:at+headerSize]
		}
		var h header
		g.next()
		h.missing = len(c.Data) == 0 || region.OK != region.Guard(func() {
			switch {
			case g.cipher != nil:
				out = s.encrypt(out, c.Data)
			case out != nil:
				out, h.sum = appendSummed(out, c.Data)
			default:
				h.sum = checksum(0, c.Length, c.Data...)
			}
		})
		if g.putHeader(head, c, h); out != nil {
			copy(out[at:], head) // only once sealed, since TCP may still retransmit from here
			rest = append(rest[:0], out)
		} else if rest = append(rest, head); !h.missing {
			rest = append(rest, c.Data...)
		}
	}
	s.buffers, s.rest, s.sealed = rest, rest, true
}

// encrypt appends the runs to out. It joins them in the spare buffer, so the ring never holds them in the clear.
func (s *sender) encrypt(out []byte, runs [][]byte) []byte {
	data := runs[0]
	if len(runs) > 1 {
		data = join(s.takeSpare()[len(out):len(out)], runs)
	}
	return s.protection.cipher.Seal(out, s.protection.nonceFor(1), data, nil)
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
		s.count, s.sealed, s.staged = 0, false, nil
		s.freeSpare()
	}
	s.retry()
	s.f.bulk.Demand(s.moved)
}

// revoke drops the data of owner's chunks, or copies it if their headers may have left and it is no copy yet.
func (s *sender) revoke(owner any) {
	for i := range s.chunks[:s.count] {
		c := &s.chunks[i]
		if !slices.Contains(c.Owners, owner) {
			continue
		}
		s.mu.Lock()
		if forget(c); s.sealed && s.spare == nil && s.staged == nil && len(s.rest) > 0 {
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
