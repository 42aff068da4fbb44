package engine

import (
	"cmp"
	"slices"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// Once a peer has a transport.BulkConn that is ready, the rest of each long transfer goes
// by that, in chunks, and never returns to frames. Requests and answers stay in the stream.
//
// Only the receiver of a transfer judges it. If it misses a chunk, the transfer ends, and
// what follows the first gap is requested anew under a new label, so that late chunks are
// discarded. If a chunk was bad that request is for frames, which tell a fault's cause.

const (
	// minBulk is the least length of a transfer that may go in chunks.
	minBulk = MaxEager + 1
	// maxEarly bounds the chunks of a transfer that have passed a missing one.
	maxEarly = 1024
)

// A label names a transfer in its chunks: a number, above the slot, above one of these kinds.
const (
	labelWrite = iota + 1
	labelRead
	labelPush

	labelKind = 3
)

func newLabel(kind uint64, slot uint8, number uint64) uint64 {
	return number<<10 | uint64(slot)<<2 | kind
}

func splitLabel(label uint64) (kind, slot, number uint64) {
	return label & labelKind, label >> 2 & 0xff, label >> 10
}

// bulkState is a peer's part in chunks.
type bulkState struct {
	// bulk is nil until the first long transfer, and if the peer has no use for it.
	bulk *bulkConn
	// requested is the number in our latest label, and announced that in the peer's.
	requested, announced uint64
	chunkAt              mono.Time // when one last arrived
}

type bulkConn struct {
	transport.BulkConn
	chunks transfers
	// pushedFetches take the chunks of the peer's pushes.
	pushedFetches container.List[transfer]
	pushTimer     timer
	// expirePush is dropPush, bound once so that a push does not allocate.
	expirePush func()
	// recent repeats the bytes of frames that end at the offset recentEnd.
	recent    []byte
	recentEnd uint64
	// replies says that a push followed at once on the last long message, which was taken at takenAt.
	replies bool
	takenAt mono.Time
}

// chunkState is a transfer's.
type chunkState struct {
	label      uint64 // zero if it goes by frames alone
	chunked    bool   // a chunk of it has been sent or has arrived
	framesOnly bool
	restarted  bool   // it is the rest of a write
	early      []span // in order
}

type span struct{ start, end int }

// closeGaps counts the early chunks that moved has reached.
func (t *transfer) closeGaps() {
	n := 0
	for ; n < len(t.early) && t.early[n].start <= t.moved; n++ {
		t.moved = max(t.moved, t.early[n].end)
	}
	t.early = t.early[n:]
}

// hasBulk tells whether p's long transfers may go in chunks, now or later.
func (p *Peer) hasBulk() bool {
	if p.bulk == nil && p.engine.bulk != nil && p.state == open {
		if conn := p.engine.bulk.Attach(p.conn, p.dialed, (*bulkEvents)(p)); conn != nil {
			p.bulk = &bulkConn{BulkConn: conn, expirePush: p.dropPush}
		}
	}
	return p.bulk != nil
}

func (p *Peer) onBulk(f *frame) {
	switch {
	case p.hasBulk():
		if !p.bulk.Told(f.body) {
			p.violated("it sent a malformed bulk frame")
		}
	case len(f.body) > 0:
		p.queueAnswer(&frame{kind: frameBulk})
	}
}

// closeBulk follows the end of the open state, after which no transfer goes on.
func (p *Peer) closeBulk() {
	if p.bulk != nil {
		p.bulk.Close()
		p.engine.stopTimer(&p.bulk.pushTimer)
	}
}

// expectChunks prepares for the chunks of a transfer that has just begun.
func (p *Peer) expectChunks() {
	p.dropPush() // which they may be behind
	p.bulk.Retry()
}

func (p *Peer) queueChunks(t *transfer) {
	p.bulk.chunks.add(t)
	p.engine.queued = true
	p.bulk.Retry()
}

func (p *Peer) stopChunks(t *transfer) {
	if p.bulk.Revoke(t); t.place == inPush {
		p.endPush(t)
	}
	t.label, t.chunked, t.early = 0, false, nil
}

// bulkEvents is a Peer as its BulkConn sees it.
type bulkEvents Peer

func (ev *bulkEvents) Tell(b []byte) { (*Peer)(ev).queueAnswer(&frame{kind: frameBulk, body: b}) }

func (ev *bulkEvents) TryTell(b []byte) bool {
	return !ev.hungUp && (*Peer)(ev).putFrame(&frame{kind: frameBulk, body: b})
}

func (ev *bulkEvents) Fill(c *transport.Chunk) bool {
	p := (*Peer)(ev)
	t := p.bulk.chunks.next()
	if t == nil {
		return false
	}
	// A short tail would cost a system call of its own at each end.
	left := t.length - t.moved
	if c.Length = min(left, transport.MaxChunk); left > c.Length && left < c.Length+minBulk {
		c.Length = left / 2
	}
	c.Label, c.Offset, t.chunked = t.label, t.moved, true
	p.repeatFrames(c)
	if p.findMemory(t, c) {
		p.bulk.chunks.sent(t, c.Length)
	} else {
		p.bulk.chunks.remove(t) // The chunk goes without its data, and the receiver asks why.
	}
	p.engine.noteActive(p)
	return true
}

// findMemory gives c its Data and Owners, unless one of its regions has been closed.
func (p *Peer) findMemory(t *transfer, c *transport.Chunk) bool {
	c.Owners = append(c.Owners, t)
	for at, end := c.Offset, c.Offset+c.Length; at < end; {
		run, owner := p.memory(t, at)
		if run == nil {
			c.Data = c.Data[:0]
			return false
		}
		run = run[:min(len(run), end-at)]
		if c.Data, at = append(c.Data, run), at+len(run); owner != c.Owners[len(c.Owners)-1] {
			c.Owners = append(c.Owners, owner)
		}
	}
	return true
}

// incoming returns the transfer that awaits the chunks with this label. If there is none,
// early says whether there may yet be one.
func (p *Peer) incoming(label uint64) (t *transfer, early bool) {
	switch kind, slot, number := splitLabel(label); kind {
	case labelWrite:
		t, early = p.served(slot), number > p.announced
	case labelRead:
		if s := p.slotAt(slot); s != nil && s.op != nil {
			t = &s.op.transfer
		}
	case labelPush:
		t, early = p.pushedFetch(number), number > p.counts.Received || number != 0 && number == p.pushed
	}
	if t == nil || t.label != label {
		return nil, early
	}
	return t, false
}

func (ev *bulkEvents) Place(c *transport.Chunk) bool {
	p := (*Peer)(ev)
	p.readRepeated(c)
	switch t, early := p.incoming(c.Label); {
	case p.state != open:
	case t == nil:
		return !early
	case c.Offset < t.moved || c.Offset+c.Length > t.length:
		p.violated("it sent a chunk that was not asked for")
	case p.findMemory(t, c):
		t.touched = true
	default:
		p.restart(t, true)
	}
	return true
}

func (ev *bulkEvents) Placed(c *transport.Chunk, intact bool) {
	p := (*Peer)(ev)
	t, _ := p.incoming(c.Label)
	p.engine.events++
	p.engine.noteActive(p)
	switch p.chunkAt = p.engine.now; {
	case t == nil:
		return
	case !intact || len(t.early) == maxEarly:
		p.restart(t, !intact)
		return
	case c.Offset <= t.moved:
		t.moved = max(t.moved, c.Offset+c.Length)
	default:
		at, _ := slices.BinarySearchFunc(t.early, c.Offset, func(s span, start int) int { return cmp.Compare(s.start, start) })
		t.early = slices.Insert(t.early, at, span{c.Offset, c.Offset + c.Length})
	}
	t.chunked = true
	t.closeGaps()
	p.checkArrived(t)
}

// checkArrived ends a transfer that is whole. A read that came by frames alone has a done frame to wait for.
func (p *Peer) checkArrived(t *transfer) {
	switch {
	case t.moved < t.length:
	case t.op == nil:
		p.endServing(t, region.OK, 0)
	case t.place == inPush:
		p.stopTransfer(t)
		p.completed(t.op)
	case t.chunked:
		p.stopTransfer(t)
		p.freeSlot(t.slot)
		p.completed(t.op)
	}
}

func (ev *bulkEvents) Lost() {
	p := (*Peer)(ev)
	var lost []*transfer
	for _, s := range p.slots {
		if s.op != nil && s.op.transfer.label&labelKind == labelRead {
			lost = append(lost, &s.op.transfer)
		}
	}
	for _, t := range p.serving {
		if t != nil && t.label&labelKind == labelWrite {
			lost = append(lost, t)
		}
	}
	p.dropPush()
	for _, t := range slices.AppendSeq(lost, p.bulk.pushedFetches.All) {
		if p.state == open {
			p.restart(t, false)
		}
	}
}

// restart has the rest of an incoming transfer sent anew.
func (p *Peer) restart(t *transfer, byFrames bool) {
	if t.op == nil {
		if byFrames {
			p.endServing(t, region.OK, doneAgain|doneByFrames)
		} else {
			p.endServing(t, region.OK, doneAgain)
		}
		return
	}
	if t.place == inSlot {
		p.slots[t.slot].op = nil
		p.queueFrame(&frame{kind: frameCancel, slot: uint64(t.slot)})
	}
	p.stopTransfer(t)
	t.framesOnly = byFrames
	p.request(t.op)
}

// activity tells whether one peer has the endpoint to itself.
type activity struct {
	latest uint64 // the id of the last with traffic
	// changedAt is when another took its place.
	changedAt mono.Time
}

func (e *Engine) noteActive(p *Peer) {
	if e.active.latest != p.id {
		if e.active.latest != 0 {
			e.active.changedAt = e.now
		}
		e.active.latest = p.id
	}
}

// Shared tells whether more than one peer has had traffic lately.
func (e *Engine) Shared() bool {
	return e.now.Sub(e.active.changedAt) < 100*time.Millisecond
}

// Bulk returns the transport whose copies the driver must run, or nil.
func (e *Engine) Bulk() transport.Bulk { return e.bulk }
