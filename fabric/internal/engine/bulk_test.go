package engine

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// fakeBulk is a transport.Bulk for one peer, and its BulkConn. It does nothing unless a test
// steps it, and then no more than the contract demands: it waits for Retry, touches memory as
// late as it may, and leaves rubbish where a chunk is not intact.
type fakeBulk struct {
	transport.Transport
	other  *fakeBulk
	events transport.BulkEvents // nil unless attached and open
	flows  [3]fakeFlow
	seen   map[string]int
}

// fakeFlow is the chunks on their way out by one connection.
type fakeFlow struct {
	open, mayFill, waiting bool
	chunks                 []*fakeChunk
}

type fakeChunk struct {
	from, to        transport.Chunk
	bytes           []byte // nil until it has left the sender's memory
	placing, wanted bool
}

type fakeConn struct{ *fakeBulk }

func (b *fakeBulk) Copies() int                 { return 0 }
func (b *fakeBulk) NextCopy(int) transport.Copy { return nil }

func (b *fakeBulk) Attach(_ transport.Conn, _ bool, ev transport.BulkEvents) transport.BulkConn {
	b.events = ev
	return fakeConn{b}
}

func (c fakeConn) Close()                       { c.events = nil }
func (c fakeConn) Demand(int)                   {}
func (c fakeConn) Describe(*transport.ConnInfo) {}

func (c fakeConn) Ready() bool {
	return c.events != nil && slices.ContainsFunc(c.flows[:], func(f fakeFlow) bool { return f.open })
}

func (c fakeConn) Retry() {
	for i := range c.flows {
		c.flows[i].mayFill, c.other.flows[i].waiting = true, false
	}
}

func (c fakeConn) Told(b []byte) bool {
	if b[0] == 'L' {
		c.events.Lost()
	}
	return true
}

func (c fakeConn) Revoke(owner any) {
	for i := range c.flows {
		for _, k := range c.flows[i].chunks {
			if slices.Contains(k.from.Owners, owner) {
				k.from.Data, k.from.Owners = nil, nil
			}
		}
		for _, k := range c.other.flows[i].chunks {
			if slices.Contains(k.to.Owners, owner) {
				k.to.Data, k.to.Owners = nil, nil
			}
		}
	}
}

func (b *fakeBulk) attached() bool { return b.events != nil && b.other.events != nil }

// toggle opens a connection, or ends it with all that is on its way.
func (b *fakeBulk) toggle(i int) {
	open := !b.flows[i].open && b.attached()
	for _, end := range []*fakeBulk{b, b.other} {
		if b.seen["lost"] += len(end.flows[i].chunks); end.flows[i].open && end.events != nil {
			end.events.Tell([]byte{'L'})
		}
		end.flows[i] = fakeFlow{open: open, mayFill: true}
	}
}

func (b *fakeBulk) fill(i int) bool {
	f, k := &b.flows[i], new(fakeChunk)
	if !f.open || !f.mayFill || len(f.chunks) == 3 || b.events == nil {
		return false
	}
	if f.mayFill = b.events.Fill(&k.from); f.mayFill {
		f.chunks = append(f.chunks, k)
	}
	return f.mayFill
}

// advance takes the first chunk of a flow one step further.
func (b *fakeBulk) advance(i int, damage bool) bool {
	f, to := &b.flows[i], b.other.events
	if len(f.chunks) == 0 || f.waiting || !b.attached() {
		return false
	}
	switch k := f.chunks[0]; {
	case k.bytes == nil:
		k.bytes = bytes.Join(k.from.Data, nil)
		k.to, k.from = k.from, transport.Chunk{}
		k.to.Data, k.to.Owners = nil, nil
	case !k.placing:
		k.placing = to.Place(&k.to)
		if f.waiting, k.wanted = !k.placing, len(k.to.Data) > 0; f.waiting {
			b.seen["waiting"]++
		}
		for _, run := range k.to.Data {
			run[0] = rubbish
		}
	default:
		intact := !damage && len(k.bytes) > 0 && len(k.to.Data) > 0
		for _, run := range k.to.Data {
			if k.bytes = k.bytes[copy(run, k.bytes):]; !intact {
				run[len(run)/2] = rubbish
			}
		}
		if f.chunks = f.chunks[1:]; !k.wanted {
			b.seen["discarded"]++
			break
		}
		if to.Placed(&k.to, intact); !intact {
			b.seen["bad"]++
		} else {
			b.seen[[]string{labelWrite: "written", labelRead: "read", labelPush: "pushed"}[k.to.Label&labelKind]]++
		}
	}
	return true
}

// No content has these bytes. Memory is filled with poison as soon as it is the program's again.
const rubbish, poison = 0xfe, 0xff

// bulkModel is two engines that do random long operations on each other.
type bulkModel struct {
	*world
	random *rand.Rand
	bulks  [2]*fakeBulk
	peers  [2]*Peer
	ops    []*Op
	ends   map[*Op]int
	// closers close one region each.
	closers []func()
	// returned is the memory that must stay poisoned, and checks are the rest of the verdict.
	returned [][]byte
	checks   []func()
	arrivals map[uint64]int
	// ahead is how many further sends and receives are under way.
	ahead int
}

const longestContent = 3*transport.MaxChunk + 100

var (
	poisoned = bytes.Repeat([]byte{poison}, longestContent)
	zeros    = make([]byte, longestContent)
	contents = func() []byte {
		b, random := make([]byte, 2*longestContent), rand.New(rand.NewPCG(0, 0))
		for i := range b {
			b[i] = 1 + byte(random.UintN(rubbish-1))
		}
		return b
	}()
)

func content(id uint64) []byte {
	return contents[id:][:[]int{2000, minBulk, 70_000, 70_000, transport.MaxChunk + 1, longestContent}[id%6]]
}

func (m *bulkModel) giveBack(mem []byte) {
	copy(mem, poisoned)
	m.returned = append(m.returned, mem)
}

// start posts r, now and then in pieces. done comes before its buffer is poisoned.
func (m *bulkModel) start(side int, r Request, done func(op *Op, buf []byte)) *Op {
	op, buf := &Op{Request: r}, r.Buf
	if m.random.IntN(3) == 0 {
		size := []int{900, 20_000}[m.random.IntN(2)]
		op.Buf = nil
		op.SetPieces((len(buf)+size-1)/size, func(i int) region.Piece {
			return region.Piece{Buf: buf[i*size : min((i+1)*size, len(buf))], Key: r.Key, Offset: int64(i * size)}
		})
	}
	op.Done = func(op *Op) {
		m.ends[op]++
		done(op, buf)
		m.giveBack(buf)
	}
	m.ops = append(m.ops, op)
	m.engines[side].root.Post(op)
	return op
}

func (m *bulkModel) wantExcuse(op *Op, regionClosed bool) {
	cancelled := op.cancelled != nil && errors.Is(op.Err, op.cancelled)
	if op.Err != nil && !cancelled && (!regionClosed || !errors.Is(op.Err, region.ErrBadKey)) {
		m.Fatalf("an operation of kind %d failed: %v", op.Kind, op.Err)
	}
}

// access writes or reads a region of its own.
func (m *bulkModel) access(side int, kind Kind, want []byte) {
	owner := m.engines[1-side]
	r, err := owner.Register(make([]byte, len(want)), region.Read|region.Write, nil)
	m.must(err)
	mem, buf := r.Bytes, make([]byte, len(want))
	if kind == Write {
		copy(buf, want)
	} else {
		copy(mem, want)
	}
	var closed, whole, untouched bool
	look := func(destination []byte) {
		whole, untouched = bytes.Equal(destination, want), bytes.Equal(destination, zeros[:len(want)])
	}
	m.closers = append(m.closers, func() {
		if !closed {
			owner.Deregister(r, func() {
				if closed = true; kind == Write {
					look(mem)
				}
				if bytes.IndexByte(mem, poison) >= 0 {
					m.Fatalf("a write's buffer was read after the write had ended")
				}
				m.giveBack(mem)
			})
		}
	})
	key := region.NewKey(r.Ref, uint64(len(mem)), r.Access)
	op := m.start(side, Request{Kind: kind, Peer: m.peers[side], Key: key, Buf: buf}, func(op *Op, _ []byte) {
		if m.wantExcuse(op, closed); kind == Read {
			look(buf)
		} else if !closed {
			look(mem)
		}
		if op.Err == nil && !whole || kind == Read && bytes.IndexByte(buf, poison) >= 0 {
			m.Fatalf("an access of kind %d and %d bytes has moved wrong ones, and gave %v", kind, len(want), op.Err)
		}
	})
	m.checks = append(m.checks, func() {
		if op.Err != nil && !op.InDoubt && !untouched {
			m.Fatalf("an access of kind %d had an effect, and gave %v beyond doubt", kind, op.Err)
		}
	})
}

func (m *bulkModel) send(side int, id uint64) {
	op := m.start(side, Request{Kind: Send, Peer: m.peers[side], Data: id, Buf: bytes.Clone(content(id))}, func(op *Op, _ []byte) { m.wantExcuse(op, false) })
	m.checks = append(m.checks, func() {
		if n := m.arrivals[id]; n > 1 || !op.InDoubt && (n == 1) != (op.Err == nil) {
			m.Fatalf("a send gave %v, and arrived %d times", op.Err, n)
		}
	})
}

func (m *bulkModel) receive(side int) {
	room := []int{longestContent, longestContent, longestContent, 50_000}[m.random.IntN(4)]
	m.start(side, Request{Kind: Recv, Buf: make([]byte, room)}, func(op *Op, buf []byte) {
		if op.Err != nil && !errors.Is(op.Err, ErrTruncated) {
			m.wantExcuse(op, false)
			return
		}
		want := content(op.Message.Data)
		if m.arrivals[op.Message.Data]++; op.Message.Len != len(want) || !bytes.HasPrefix(buf, want[:min(len(want), room)]) {
			m.Fatalf("a message of %d bytes is damaged", len(want))
		}
	})
}

// drain lets all that can move do so, without further faults.
func (m *bulkModel) drain() {
	for moved := true; moved; {
		m.wait(pushWait)
		moved = false
		for _, b := range m.bulks {
			for i := range b.flows {
				moved = b.fill(i) || moved
				moved = b.advance(i, false) || moved
			}
		}
	}
	m.run()
}

func (m *bulkModel) step(messagesOnly bool) {
	side, flow := m.random.IntN(2), m.random.IntN(len(m.bulks[0].flows))
	id, b := uint64(len(m.ops))*6+m.random.Uint64N(6), m.bulks[side]
	switch action := m.random.IntN(1000); {
	case action < 8 && !messagesOnly:
		m.access(side, []Kind{Write, Read}[action%2], content(id))
	case action < 20:
		// Unless receives keep ahead, only a lone message is pushed.
		if len(m.peers[side].offered) <= m.ahead || action == 19 {
			m.send(side, id)
		}
	case action < 40:
		if m.engines[side].root.pending.Len() < 1+m.ahead+action/39 {
			m.receive(side)
		}
	case action < 46 && len(m.ops) > 0:
		op := m.ops[len(m.ops)-1-m.random.IntN(min(len(m.ops), 4))]
		op.service.engine.Cancel(op, context.Canceled)
	case action < 48 && len(m.closers) > 0:
		m.closers[len(m.closers)-1-m.random.IntN(min(len(m.closers), 2))]()
	case action < 52 || action < 60 && !b.flows[flow].open:
		b.toggle(flow)
	case action < 70:
		m.now = m.now.Add(pushWait / 2)
	case action < 200:
		m.engines[side].Poll()
	case action < 400:
		b.fill(flow)
	default:
		b.advance(flow, action%30 == 0)
	}
}

// Whatever chunks are late, out of order, damaged or lost: each operation ends once and with the right
// bytes, none fails but by a cancel or a closed region, and no memory is touched once it is given back.
func TestChunksSurviveEveryFault(t *testing.T) {
	seen := map[string]int{}
	for seed := range seeds(*bulkSeeds) {
		m := &bulkModel{world: newWorld(seeded{t, seed}), random: rand.New(rand.NewPCG(seed, 2)), ends: map[*Op]int{}, arrivals: map[uint64]int{}}
		m.mode, m.cut = plain+mode(seed%2), []int{0, 0, 1400}[seed%3]
		m.ahead = []int{0, 0, 4, 0, 0, 4, 4}[seed%7]
		m.bulks = [2]*fakeBulk{{seen: seen}, {seen: seen}}
		for i, b := range m.bulks {
			m.wrap = func(device transport.Transport) transport.Transport {
				b.Transport, b.other = device, m.bulks[1-i]
				return b
			}
			m.open(Config{})
		}
		m.peers[0], m.peers[1] = m.connect(m.engines[0], m.engines[1])
		for range 1500 * (1 + m.ahead/2) {
			if m.step(seed%5 == 0); m.peers[0].bulk != nil && m.peers[0].bulk.pushedFetches.Len() > 1 {
				seen["pushed with another"]++
			}
		}
		for side, e := range m.engines {
			for m.drain(); e.root.Activity().Unreceived > 0; m.drain() {
				m.receive(side)
			}
		}
		for _, op := range m.ops {
			if op.Pending() && (op.Kind != Recv || op.stage != matching) {
				m.Fatalf("an operation of kind %d still waits for %s", op.Kind, op.Waiting())
			}
		}
		for _, p := range m.peers {
			if p.state != open || p.slotsTaken()+p.inDoubt+len(p.offered)+len(p.rendezvous) != 0 || p.bulk != nil && p.bulk.pushedFetches.Len()+p.bulk.chunks.unsent != 0 {
				m.Fatalf("a peer is not at rest: %v, %+v", p.err, p.initiator)
			}
		}
		for _, closeRegion := range m.closers {
			closeRegion()
		}
		m.closeAll()
		for _, check := range m.checks {
			check()
		}
		if slices.ContainsFunc(m.ops, func(op *Op) bool { return m.ends[op] != 1 }) {
			m.Fatalf("an operation has not ended exactly once")
		}
		if slices.ContainsFunc(m.returned, func(mem []byte) bool { return !bytes.Equal(mem, poisoned[:len(mem)]) }) {
			m.Fatalf("memory was written after it had been given back")
		}
	}
	for _, fate := range []string{"written", "read", "pushed", "pushed with another", "waiting", "discarded", "bad", "lost"} {
		if seen[fate] == 0 {
			t.Errorf("no chunk was %s: %v", fate, seen)
		}
	}
	t.Log(seen)
}

var bulkSeeds = flag.Uint64("bulk-seeds", 100, "how many seeds TestChunksSurviveEveryFault tries")

// seeded names the seed in each failure.
type seeded struct {
	*testing.T
	seed uint64
}

func (s seeded) Fatalf(format string, args ...any) {
	s.Helper()
	s.T.Fatalf("seed %d: "+format, append([]any{s.seed}, args...)...)
}

// FuzzListsAndChunks has a peer with the key of half a buffer make a list request, and then send
// any chunks. A zero ref in the list stands for that key. Each chunk is a label's low byte,
// its number, and its offset and length in units of 256 bytes.
func FuzzListsAndChunks(f *testing.F) {
	const size = 40 << 10
	whole := appendExtent(nil, &region.Ref{}, 0, size)
	for _, write := range []bool{true, false} {
		f.Add(write, uint64(0), whole, []byte{labelWrite, 1, 80, 80, labelWrite, 1, 0, 80})
		f.Add(write, uint64(300), appendExtent(whole, &region.Ref{}, 7, 0), []byte{labelWrite, 1, 2, 200, labelRead, 1, 0, 1})
		f.Add(write, uint64(size), appendExtent(whole, &region.Ref{}, 1, size), []byte{labelPush, 0, 0, 1, labelWrite, 2, 0, 1})
		f.Add(write, uint64(1<<63), bytes.Repeat(whole, maxListed+1), []byte{})
		f.Add(write, uint64(0), whole[:21], []byte{})
	}
	f.Fuzz(func(t *testing.T, write bool, resume uint64, list, chunks []byte) {
		w, b := newWorld(t), &fakeBulk{other: new(fakeBulk)}
		w.mode, w.wrap = plain, func(device transport.Transport) transport.Transport {
			b.Transport = device
			return b
		}
		e, mem := w.open(Config{}), make([]byte, 2*size)
		r, err := e.Register(mem[:size], region.Read|region.Write, nil)
		w.must(err)
		raw, p := w.rawConnect(e)
		p.hasBulk()
		b.flows[0].open = true
		request := frame{kind: frameReadList, number: resume, code: 1, body: bytes.ReplaceAll(list[:min(len(list), maxControl)], make([]byte, 20), appendRef(nil, &r.Ref))}
		if write {
			request.kind = frameWriteList
		}
		w.say(raw, request)
		check := func(c *transport.Chunk) {
			n := 0
			for _, run := range c.Data {
				n += copy(run, poisoned)
			}
			if n != 0 && n != c.Length || !bytes.Equal(mem[size:], zeros[:size]) {
				t.Fatalf("a chunk of %d bytes at %d got %d bytes, or some outside the region", c.Length, c.Offset, n)
			}
		}
		for c := new(transport.Chunk); b.events != nil && b.events.Fill(c); c = new(transport.Chunk) {
			check(c)
		}
		for ; len(chunks) >= 4 && b.events != nil; chunks = chunks[4:] {
			c := &transport.Chunk{Label: uint64(chunks[0]) | uint64(chunks[1])<<10, Offset: int(chunks[2]) << 8, Length: max(int(chunks[3])<<8, 1)}
			if b.events.Place(c) && len(c.Data) > 0 {
				if check(c); !write {
					t.Fatal("a read has let the peer write")
				}
				b.events.Placed(c, true)
			}
		}
		w.must(raw.device.Close())
		w.closeAll()
	})
}
