//go:build provider

package provider

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
	"github.com/xfab-io/xfab/fabric"
)

// The top two bits of xfab's tag are the provider's.
const (
	tagMask     = 1<<fi.TagBits - 1
	tagHasData  = 1 << 62 // the message carries remote CQ data; never matched on
	tagUntagged = 1 << 63
	// The notice of a write with remote CQ data has the write's length in its low bits.
	tagNotice  = tagUntagged | 1<<61
	noticeSize = 1<<32 - 1
)

var (
	errNoMessage = fi.Errorf(fi.ErrNoMessage, "peek: no matching message has arrived")
	errCanceled  = fi.Errorf(fi.ErrCanceled, "the operation was canceled")

	errAfterFailedWrite = fi.Errorf(fi.ErrCanceled, "send: not sent, because an earlier write or atomic to this peer failed")
)

// A Request is a data transfer call; see struct xfab_request.
type Request struct {
	What, Flags       uint64
	Buf               []byte
	Peer              uint64
	Context           uintptr
	Tag, Ignore, Data uint64
	Addr, Key         uint64
	Atomic            Atomic
}

func (e *Endpoint) Post(req *Request) error {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	var err error
	switch {
	case !e.enabled:
		err = fi.Errorf(fi.ErrBadState, "the endpoint is not enabled; call fi_enable")
	case req.What&fi.Recv != 0:
		err = e.postReceive(req)
	default:
		err = e.postSend(req)
	}
	if err != nil || req.Flags&fi.More == 0 {
		e.channel.flush()
	}
	return err
}

func errTag(tag uint64) error {
	return fi.Errorf(fi.ErrInvalid, "tag %#x has more than the %d bits of mem_tag_format", tag, fi.TagBits)
}

// postSend posts a send, an RMA operation or an atomic.
func (e *Endpoint) postSend(req *Request) error {
	copied := req.Flags&fi.Inject != 0 && req.What&fi.Read == 0
	switch {
	case e.tx == nil:
		return fi.ErrNoCQ
	case req.Flags&^fi.TxFlags != 0, req.Flags&fi.RemoteCQData != 0 && req.What&(fi.Read|fi.Atomic) != 0:
		return fi.ErrBadFlags
	case len(req.Buf) > fi.MaxSize, copied && len(req.Buf) > fi.MaxInject:
		return fi.ErrMsgSize
	case req.Tag > tagMask:
		return errTag(req.Tag)
	case e.only != nil && e.only.peer == nil:
		return fi.ErrNotConnected
	}
	r, err := e.routeTo(req.Peer)
	if err != nil {
		return err
	}
	// A program that only injects has no reason to read its completion queue.
	const reapEvery = 64
	if e.sending%reapEvery == 0 && e.sending > 0 || !e.channel.hasRoom() {
		e.channel.progress()
	}
	if e.sending >= fi.MaxSending || !e.channel.hasRoom() {
		return fi.ErrAgain
	}

	o := e.newOperation(req, r)
	op := &o.op
	op.Buf, op.Fence = req.Buf, req.Flags&fi.Fence != 0
	if copied {
		o.spare = append(o.spare[:0], req.Buf...)
		op.Buf = o.spare
	}
	if req.Flags&fi.RemoteCQData != 0 {
		op.Tag, op.Data = tagHasData, req.Data
	}
	o.addr, o.key = req.Addr, req.Key
	switch {
	case req.What&fi.Send != 0:
		op.Kind, op.Sync = fabric.OpSend, req.Flags&fi.MatchComplete != 0
		if op.Tag |= req.Tag; req.What&fi.Msg != 0 {
			op.Tag |= tagUntagged
		}
		// Only a short send completes before the peer has it.
		o.confirm = req.Flags&(fi.TransmitComplete|fi.DeliveryComplete) != 0 && !op.Sync &&
			len(req.Buf) <= e.channel.host.limits.MaxEager
	case req.What&fi.Atomic != 0:
		op.Kind, op.Buf, o.atomic, o.result = fabric.OpFetchAdd, nil, req.Atomic, req.Buf
	case req.What&fi.Read != 0:
		op.Kind = fabric.OpRead
	case req.Flags&fi.RemoteCQData != 0:
		op.Kind, op.Tag = fabric.OpWriteNotify, op.Tag|tagNotice|uint64(len(req.Buf))
	default:
		op.Kind = fabric.OpWrite
	}
	r.send(o)
	return nil
}

func (e *Endpoint) postReceive(req *Request) (err error) {
	allowed, match := uint64(fi.RxFlags), fabric.Match{Tag: tagUntagged, Ignore: tagHasData}
	if req.What&fi.Tagged != 0 {
		allowed = allowed&^fi.MultiRecv | fi.Peek | fi.Claim | fi.Discard
		match = fabric.Match{Tag: req.Tag &^ req.Ignore, Ignore: req.Ignore&tagMask | tagHasData}
	}
	special := req.Flags & (fi.Peek | fi.Claim | fi.Discard)
	switch {
	case e.rx == nil:
		return fi.ErrNoCQ
	case req.Flags&^allowed != 0, special == fi.Discard, special == fi.Peek|fi.Claim|fi.Discard:
		return fi.ErrBadFlags
	case e.receiving >= fi.MaxPosted || !e.channel.hasRoom():
		return fi.ErrAgain
	case special&(fi.Peek|fi.Claim) == fi.Claim:
		return e.takeClaimed(req)
	case req.What&fi.Tagged != 0 && match.Tag > tagMask:
		return errTag(req.Tag)
	case e.failedToConnect():
		return fi.ErrNotConnected
	}
	var r *route
	if e.only != nil || e.caps&fi.DirectedRecv != 0 && req.Peer != fi.NoAddress {
		if r, err = e.routeTo(req.Peer); err != nil {
			return err
		}
	}
	if special != 0 {
		return e.peek(req, r, match)
	}
	if req.Flags&fi.MultiRecv != 0 && r != e.only {
		return fi.Errorf(fi.ErrInvalid, "an FI_MULTI_RECV buffer takes messages from every sender; pass FI_ADDR_UNSPEC")
	}
	if o := e.newReceive(req, r, match); req.What&fi.Tagged != 0 {
		e.receive(o)
	} else {
		e.receiveUntagged(o)
	}
	return nil
}

func (e *Endpoint) failedToConnect() bool {
	return e.only != nil && e.started && e.only.peer == nil && e.only.stopDial == nil
}

func (e *Endpoint) newReceive(req *Request, r *route, m fabric.Match) *operation {
	o := e.newOperation(req, r)
	o.op.Kind, o.op.Match, o.op.Buf = fabric.OpRecv, m, req.Buf[:min(len(req.Buf), fi.MaxSize)]
	if o.discard = req.Flags&fi.Discard != 0; req.Flags&fi.MultiRecv != 0 {
		o.multi = &multiRecv{posted: o, min: e.minMultiRecv}
		o.entry.Flags |= fi.MultiRecv
	}
	return o
}

// sender returns the Peer from which a receive directed at r takes its message, or
// nil if there is none yet.
func (r *route) sender(m fabric.Match) *fabric.Peer {
	if r.leftMessage(m) {
		return r.former
	}
	return r.peer
}

// receive posts a receive, or holds it until its sender is connected. Receives
// match in the order posted, so one from any sender is held behind that, and all
// others behind it in turn.
func (e *Endpoint) receive(o *operation) {
	if e.closed || e.failedToConnect() { // while it waited behind a multi-receive buffer
		o.fail(errCanceled)
		return
	}
	r, m := o.route, &o.op.Match
	if r != nil {
		if m.From = r.sender(*m); m.From == nil {
			r.dial()
		}
	}
	if e.heldWildcard || r == nil && len(e.held) > 0 || r != nil && m.From == nil {
		e.held = append(e.held, o)
		e.heldWildcard = e.heldWildcard || r == nil
		return
	}
	e.channel.add(o, &o.op)
}

// releaseHeld posts the held receives that need wait no longer.
func (e *Endpoint) releaseHeld() {
	held := e.held
	e.held, e.heldWildcard = nil, false
	for _, o := range held {
		e.receive(o)
	}
	e.channel.flush()
}

// failHeld fails the held receives that are picked, and reports whether there was one.
func (e *Endpoint) failHeld(err error, picked func(*operation) bool) bool {
	var failed []*operation
	e.held = slices.DeleteFunc(e.held, func(o *operation) bool {
		if e.closed || picked(o) {
			failed = append(failed, o)
			return true
		}
		return false
	})
	if len(failed) == 0 {
		return false
	}
	e.releaseHeld()
	for _, o := range failed {
		o.fail(err)
	}
	e.channel.flush()
	return true
}

// peek reports on the first matching message, and claims or discards it if asked.
func (e *Endpoint) peek(req *Request, r *route, m fabric.Match) error {
	if _, taken := e.claims[req.Context]; req.Flags&fi.Claim != 0 && (req.Context == 0 || taken) {
		return fi.Errorf(fi.ErrInvalid, "FI_CLAIM needs a context that holds no other claim")
	}
	e.channel.flush()
	if r != nil {
		m.From = r.sender(m)
	}
	var msg fabric.Message
	var found bool
	var err error
	// A held receive may have the first right to a message that is there.
	if h := e.channel.host; !e.heldWildcard && (m.From != nil || r == nil && len(e.held) == 0) {
		if req.Flags&(fi.Claim|fi.Discard) != 0 {
			msg, found, err = h.tryClaim(m)
		} else {
			msg, found, err = h.Probe(m)
		}
	}
	if err == nil && !found {
		err = errNoMessage
	}
	if err == nil && req.Flags&fi.Discard != 0 {
		o := e.newReceive(req, r, msg.Match())
		e.channel.add(o, &o.op)
		return nil
	}
	o := e.newOperation(req, r)
	if o.report = true; err != nil {
		o.fail(err)
		return nil
	}
	if req.Flags&fi.Claim != 0 {
		e.claims[req.Context] = msg
	}
	o.describe(&msg)
	o.finish()
	return nil
}

// tryClaim is Probe that also claims. The sender may cancel the message between
// the two, and Claim must not then wait for another with the domain locked.
func (h *host) tryClaim(m fabric.Match) (fabric.Message, bool, error) {
	for {
		msg, found, err := h.Probe(m)
		if !found {
			return msg, false, err
		}
		ctx, stop := context.WithTimeout(context.Background(), 10*time.Millisecond)
		msg, err = h.Claim(ctx, msg.Match())
		stop()
		if !errors.Is(err, context.DeadlineExceeded) {
			return msg, err == nil, err
		}
	}
}

func (e *Endpoint) takeClaimed(req *Request) error {
	msg, ok := e.claims[req.Context]
	if !ok {
		return fi.Errorf(fi.ErrInvalid, "the context holds no claim; make one with FI_PEEK | FI_CLAIM")
	}
	delete(e.claims, req.Context)
	o := e.newReceive(req, nil, msg.Match())
	e.channel.add(o, &o.op)
	return nil
}

// awaitNotices posts the receives that turn remote CQ data of writes into
// completions. Each is posted again when its completion has been read.
func (e *Endpoint) awaitNotices(from *fabric.Peer) {
	const standing = 4
	if e.rx == nil || e.caps&fi.RMA == 0 || e.caps&fi.RemoteWrite == 0 {
		return
	}
	for range standing {
		req := Request{What: fi.RMA | fi.RemoteWrite, Flags: fi.Completion}
		o := e.newReceive(&req, nil, fabric.Match{From: from, Tag: tagNotice, Ignore: tagHasData | noticeSize})
		e.channel.add(o, &o.op)
	}
	e.channel.flush()
}

// Cancel cancels one operation with this context, if there is one.
func (e *Endpoint) Cancel(opContext uintptr) error {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	o := e.pending(opContext)
	switch {
	case o == nil:
		return fi.ErrNoEntry
	case slices.Contains(e.behind, o):
		e.behind = slices.DeleteFunc(e.behind, func(waiting *operation) bool { return waiting == o })
		o.fail(errCanceled)
	case o.multi != nil:
		o.multi.cancel()
	default:
		o.cancel()
	}
	e.channel.progress()
	return nil
}

func (o *operation) cancel() {
	e := o.endpoint
	e.channel.flush()
	switch {
	case o.parts > 0:
		o.canceled = true
		e.channel.queueFor(o).Cancel(o.id)
	case !e.failHeld(errCanceled, func(held *operation) bool { return held == o }):
		r := o.route
		r.backlog = slices.DeleteFunc(r.backlog, func(waiting *operation) bool { return waiting == o })
		o.fail(errCanceled)
		r.advance()
	}
}

// pending finds an operation by its context. It looks outwards from the last one
// found, since programs cancel in the order in which they posted, or the reverse.
func (e *Endpoint) pending(opContext uintptr) *operation {
	d := e.domain
	for distance := 0; opContext != 0 && distance < len(d.ops); distance++ {
		for _, id := range [...]int{d.lastFound + distance, d.lastFound - distance} {
			if id < 0 || id >= len(d.ops) {
				continue
			}
			if o := d.ops[id]; o.endpoint == e && o.entry.Context == opContext && !o.ended {
				d.lastFound = id
				return o
			}
		}
	}
	return nil
}
