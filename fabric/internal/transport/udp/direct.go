package udp

import (
	"context"
	"encoding/binary"
	"errors"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/xdprma"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// A lone small read or atomic travels outside the stream, so that the peer's XDP
// program can answer it. Several are better packed together, and go as frames.

const (
	// directTries is how often a request is sent to the program before it goes to the process.
	directTries = 3
	// After directStrikes such operations in a row, direct requests pause: for
	// minDirectPause, and twice as long after each further one.
	directStrikes                  = 2
	minDirectPause, maxDirectPause = 100 * time.Millisecond, time.Minute
)

// directCall is the request that awaits its reply, since it was first sent.
type directCall struct {
	// active is set until the reply, and op until the operation has ended. An atomic
	// that is cancelled holds the stream back, so that nothing overtakes it.
	active, holdsStream bool
	op                  *transport.RMA
	request             wire.Request
	tries               int
	since, retryAt      mono.Time

	strikes  int
	resumeAt mono.Time
	// failed holds the operations whose Completed awaits the next tick.
	failed container.Queue[*transport.RMA]
}

var directVerbs = [...]wire.Verb{transport.Read: wire.Read, transport.FetchAdd: wire.FetchAdd, transport.CompareSwap: wire.CompareSwap}

// Post implements transport.RMAConn.
func (s *session) Post(op *transport.RMA) bool {
	d := &s.call
	if !op.Ref.Shared() || !op.Alone || d.active || op.Verb == transport.Write || len(op.Buf) > wire.MaxDirectRead ||
		s.state != open || s.sealer != nil || !s.path.XDP || s.link.proven == 0 || s.life.sentAt < d.resumeAt {
		return false
	}
	r := &d.request
	r.Kind, r.Ref, r.Offset, r.Operand, r.Expect = directVerbs[op.Verb], op.Ref, op.Offset, op.Operand, op.Expect
	if r.Op, r.Length = r.Op+1, len(op.Buf); op.Verb != transport.Read {
		r.Length = region.WordSize
	}
	d.active, d.op, d.tries, d.retryAt = true, op, 0, 0
	s.schedule()
	return true
}

// Cancel implements transport.RMAConn.
func (s *session) Cancel(op *transport.RMA) {
	if s.call.op == op {
		s.failDirect(context.Canceled)
		s.schedule()
	}
}

func (s *session) failDirect(err error) {
	d := &s.call
	if d.op == nil {
		return
	}
	d.op.Err, d.op.InDoubt = err, d.tries > 0 && d.request.Kind != wire.Read
	if d.holdsStream = d.op.InDoubt; !d.holdsStream {
		d.finish()
	}
	d.failed.Push(d.op)
	d.op = nil
}

func (d *directCall) finish() {
	d.active, d.holdsStream, d.since, d.retryAt = false, false, 0, mono.Never
}

// sendDirect sends the request, for the first time or again.
func (s *session) sendDirect(now mono.Time) (sent bool) {
	d, via := &s.call, netio.Frame
	if d.tries >= directTries {
		via = netio.Single
	}
	b := s.route.Buffer(via, wire.DirectSize(d.request.Length))
	if b == nil {
		return false
	}
	s.route.Commit(len(d.request.Append(b[:0], s.id.Other(), s.flags(via))))
	s.countSent(via, 1)
	s.life.work(now)
	wait := s.probeTimeout()
	if d.tries++; d.tries == 1 {
		d.since = now
	} else {
		s.countRetransmit()
	}
	if d.tries > directTries {
		wait = min(max(wait, now.Sub(d.since)), s.t.cfg.PeerTimeout/keepalivesPerTimeout)
		s.doubt(now)
	}
	d.retryAt = now.Add(wait)
	return true
}

// receiveReply takes an answer, which is no sign that the peer's process lives.
func (s *session) receiveReply(now mono.Time, h wire.Header, packet []byte, a *netio.Arrival) (work bool) {
	var reply wire.Reply
	if !s.checkDirect(reply.Parse(packet)) {
		return false
	}
	s.countReceived(h, a)
	d := &s.call
	if h.Flags&wire.ToSocket == 0 {
		d.strikes, d.resumeAt = 0, 0 // even a late one shows that answers get through
	}
	if !d.active || d.tries == 0 || reply.Op != d.request.Op {
		s.t.drops[dropDuplicate]++
		return false
	}
	if reply.Verdict == region.OK && len(reply.Data) != d.request.Length {
		s.violate("it sent a malformed direct reply")
		return false
	}
	if reply.ByProgram {
		s.traffic.Direct++
		s.t.traffic.Direct++
	} else if h.Flags&wire.ToSocket != 0 {
		// Some devices take XDP_TX's packets and deliver none.
		if d.strikes++; d.strikes >= directStrikes {
			d.resumeAt = now.Add(min(minDirectPause<<min(d.strikes-directStrikes, 16), maxDirectPause))
		}
	}
	op := d.op
	if d.finish(); op == nil {
		return true
	}
	switch d.op, op.Err = nil, transport.VerdictError(reply.Verdict); {
	case op.Err != nil:
	case op.Verb != transport.Read:
		op.Result = binary.LittleEndian.Uint64(reply.Data)
	case region.Copy(op.Buf, reply.Data) != region.OK:
		op.Err, op.InDoubt = transport.ErrBuffer, true
	}
	s.events.Completed(op)
	return true
}

// Admit implements transport.Conn.
func (s *session) Admit() {
	s.admitted = true
	s.route.Serve(s.state == open && s.sealer == nil)
}

// receiveRequest answers what the XDP program has not: a request that is refused,
// or that came by another queue or without the program.
func (s *session) receiveRequest(now mono.Time, h wire.Header, packet []byte, a *netio.Arrival) (work bool) {
	var r wire.Request
	if !s.checkDirect(r.Parse(packet)) {
		return false
	}
	if s.notePause(now); s.life.challengedAt != 0 {
		s.t.drops[dropPaused]++
		return false
	}
	if s.state != open || !s.admitted || a.Remote != s.remote {
		s.t.drops[dropUnknownSession]++
		return false
	}
	s.countReceived(h, a)
	s.life.work(now)
	var word [region.WordSize]byte
	reply, via := wire.Reply{Op: r.Op}, s.smallLink()
	if reply.Data, reply.Verdict = s.t.cfg.Regions.Resolve(&r.Ref, r.Offset, uint64(r.Length), r.Kind.Needs()); r.Kind != wire.Read {
		found, ok := uint64(0), false
		verdict := region.Guard(func() { found, ok = xdprma.Once(s.route.Entry(), &r, reply.Data) })
		// A repeat gets the first result. If a good key gets none, the operation is long over.
		if reply.Data, reply.Verdict = nil, max(reply.Verdict, verdict, region.BadKey); ok {
			reply.Data, reply.Verdict = binary.LittleEndian.AppendUint64(word[:0], found), region.OK
		}
	}
	if h.Flags&wire.ToSocket != 0 {
		via = netio.Single
	}
	if b := s.route.Buffer(via, len(packet)); b != nil {
		build := func() { b = reply.Append(b[:0], s.id.Other(), s.flags(via)) }
		if region.Guard(build) != region.OK {
			reply.Verdict, reply.Data = region.Faulted, nil
			build()
		}
		s.route.Commit(len(b))
		s.countSent(via, 1)
		s.schedule() // for the flush
	}
	return true
}

// checkDirect counts a direct packet that cannot be read, or that came under a Secret.
func (s *session) checkDirect(err error) (ok bool) {
	switch {
	case s.opener != nil || errors.Is(err, wire.ErrChecksum):
		s.dropUnverified()
	case err != nil:
		s.t.drops[dropMalformed]++
	}
	return err == nil && s.opener == nil
}
