//go:build provider

package main

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/xfab-io/xfab/fabric"
)

// The top two bits of xfab's tag are the provider's.
const (
	tagMask     = 1<<tagBits - 1
	tagHasData  = 1 << 62 // the message carries remote CQ data; never matched on
	tagUntagged = 1 << 63
	// The notice of a write with remote CQ data has the write's length in its low bits.
	tagNotice  = tagUntagged | 1<<61
	noticeSize = 1<<32 - 1
)

// A request is a data transfer call; see struct xfab_request.
type request struct {
	what, flags       uint64
	buf               []byte
	peer              uint64
	context           uintptr
	tag, ignore, data uint64
	addr, key         uint64
	operand, expect   uint64
	swap              bool
}

func (e *endpoint) post(req *request) error {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	var err error
	switch {
	case !e.enabled:
		err = refuse(eBadState, "the endpoint is not enabled; call fi_enable")
	case req.what&fiRecv != 0:
		err = e.postReceive(req)
	default:
		err = e.postSend(req)
	}
	if err != nil || req.flags&fiMore == 0 {
		e.channel.flush()
	}
	return err
}

func errTag(tag uint64) error {
	return refuse(eInvalid, "tag %#x has more than the %d bits of mem_tag_format", tag, tagBits)
}

// postSend posts a send, an RMA operation or an atomic.
func (e *endpoint) postSend(req *request) error {
	copied := req.flags&fiInject != 0 && req.what&fiRead == 0
	switch {
	case e.tx == nil:
		return eNoCQ
	case req.flags&^txFlags != 0, req.flags&fiRemoteCQData != 0 && req.what&(fiRead|fiAtomic) != 0:
		return eBadFlags
	case len(req.buf) > maxSize, copied && len(req.buf) > maxInject:
		return eMsgSize
	case req.tag > tagMask:
		return errTag(req.tag)
	case e.only != nil && e.only.peer == nil:
		return eNotConnected
	}
	r, err := e.routeTo(req.peer)
	if err != nil {
		return err
	}
	// A program that only injects has no reason to read its completion queue.
	const reapEvery = 64
	if e.sending%reapEvery == 0 && e.sending > 0 || !e.channel.hasRoom() {
		e.channel.progress()
	}
	if e.sending >= maxSending || !e.channel.hasRoom() {
		return eAgain
	}

	o := e.newOperation(req, r)
	op := &o.op
	op.Buf, op.Fence = req.buf, req.flags&fiFence != 0
	if copied {
		o.spare = append(o.spare[:0], req.buf...)
		op.Buf = o.spare
	}
	if req.flags&fiRemoteCQData != 0 {
		op.Tag, op.Data = tagHasData, req.data
	}
	o.addr, o.key = req.addr, req.key
	switch {
	case req.what&fiSend != 0:
		op.Kind, op.Sync = fabric.OpSend, req.flags&fiMatchComplete != 0
		if op.Tag |= req.tag; req.what&fiMsg != 0 {
			op.Tag |= tagUntagged
		}
		// Only a short send completes before the peer has it.
		o.confirm = req.flags&(fiTransmitComplete|fiDeliveryComplete) != 0 && !op.Sync &&
			len(req.buf) <= e.channel.host.limits.MaxEager
	case req.what&fiAtomic != 0:
		op.Kind, op.Operand, op.Expect, op.Buf = fabric.OpFetchAdd, req.operand, req.expect, nil
		if o.result = req.buf; req.swap {
			op.Kind = fabric.OpCompareSwap
		}
	case req.what&fiRead != 0:
		op.Kind = fabric.OpRead
	case req.flags&fiRemoteCQData != 0:
		op.Kind, op.Tag = fabric.OpWriteNotify, op.Tag|tagNotice|uint64(len(req.buf))
	default:
		op.Kind = fabric.OpWrite
	}
	r.send(o)
	return nil
}

func (e *endpoint) postReceive(req *request) (err error) {
	allowed, match := uint64(rxFlags), fabric.Match{Tag: tagUntagged, Ignore: tagHasData}
	if req.what&fiTagged != 0 {
		allowed |= fiPeek | fiClaim | fiDiscard
		match = fabric.Match{Tag: req.tag &^ req.ignore, Ignore: req.ignore&tagMask | tagHasData}
	}
	special := req.flags & (fiPeek | fiClaim | fiDiscard)
	switch {
	case e.rx == nil:
		return eNoCQ
	case req.flags&^allowed != 0, special == fiDiscard, special == fiPeek|fiClaim|fiDiscard:
		return eBadFlags
	case e.receiving >= maxPosted || !e.channel.hasRoom():
		return eAgain
	case special&(fiPeek|fiClaim) == fiClaim:
		return e.takeClaimed(req)
	case req.what&fiTagged != 0 && match.Tag > tagMask:
		return errTag(req.tag)
	case e.only != nil && e.started && e.only.peer == nil && e.only.stopDial == nil:
		return eNotConnected
	}
	var r *route
	if e.only != nil || e.caps&fiDirectedRecv != 0 && req.peer != noAddress {
		if r, err = e.routeTo(req.peer); err != nil {
			return err
		}
	}
	if special != 0 {
		return e.peek(req, r, match)
	}
	e.receive(e.newReceive(req, r, match))
	return nil
}

func (e *endpoint) newReceive(req *request, r *route, m fabric.Match) *operation {
	o := e.newOperation(req, r)
	o.op.Kind, o.op.Match, o.op.Buf = fabric.OpRecv, m, req.buf[:min(len(req.buf), maxSize)]
	o.discard = req.flags&fiDiscard != 0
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
func (e *endpoint) receive(o *operation) {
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
func (e *endpoint) releaseHeld() {
	held := e.held
	e.held, e.heldWildcard = nil, false
	for _, o := range held {
		e.receive(o)
	}
	e.channel.flush()
}

// failHeld fails the held receives that doomed picks, and reports whether there was one.
func (e *endpoint) failHeld(err error, doomed func(*operation) bool) bool {
	before := len(e.held)
	e.held = slices.DeleteFunc(e.held, func(o *operation) bool {
		if e.closed || doomed(o) {
			o.fail(err)
			return true
		}
		return false
	})
	if len(e.held) == before {
		return false
	}
	e.releaseHeld()
	return true
}

// peek reports on the first matching message, and claims or discards it if asked.
func (e *endpoint) peek(req *request, r *route, m fabric.Match) error {
	if _, taken := e.claims[req.context]; req.flags&fiClaim != 0 && (req.context == 0 || taken) {
		return refuse(eInvalid, "FI_CLAIM needs a context that holds no other claim")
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
		if req.flags&(fiClaim|fiDiscard) != 0 {
			msg, found, err = h.tryClaim(m)
		} else {
			msg, found, err = h.Probe(m)
		}
	}
	if err == nil && !found {
		err = errNoMessage
	}
	if err == nil && req.flags&fiDiscard != 0 {
		o := e.newReceive(req, r, msg.Match())
		e.channel.add(o, &o.op)
		return nil
	}
	o := e.newOperation(req, r)
	if o.report = true; err != nil {
		o.fail(err)
		return nil
	}
	if req.flags&fiClaim != 0 {
		e.claims[req.context] = msg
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

func (e *endpoint) takeClaimed(req *request) error {
	msg, ok := e.claims[req.context]
	if !ok {
		return refuse(eInvalid, "the context holds no claim; make one with FI_PEEK | FI_CLAIM")
	}
	delete(e.claims, req.context)
	o := e.newReceive(req, nil, msg.Match())
	e.channel.add(o, &o.op)
	return nil
}

// awaitNotices posts the receives that turn remote CQ data of writes into
// completions. Each is posted again when its completion has been read.
func (e *endpoint) awaitNotices(from *fabric.Peer) {
	const standing = 4
	if e.rx == nil || e.caps&fiRMA == 0 || e.caps&fiRemoteWrite == 0 {
		return
	}
	for range standing {
		req := request{what: fiRMA | fiRemoteWrite, flags: fiCompletion}
		o := e.newReceive(&req, nil, fabric.Match{From: from, Tag: tagNotice, Ignore: tagHasData | noticeSize})
		e.channel.add(o, &o.op)
	}
	e.channel.flush()
}

// cancel cancels one operation with this context, if there is one.
func (e *endpoint) cancel(opContext uintptr) error {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	e.channel.flush()
	switch o := e.pending(opContext); {
	case o == nil:
		return eNoEntry
	case o.parts > 0:
		e.channel.queue.Cancel(o.id)
		e.channel.progress()
	case !e.failHeld(errCanceled, func(held *operation) bool { return held == o }):
		r := o.route
		r.backlog = slices.DeleteFunc(r.backlog, func(waiting *operation) bool { return waiting == o })
		o.fail(errCanceled)
		r.advance()
	}
	return nil
}

// pending finds an operation by its context. It looks outwards from the last one
// found, since programs cancel in the order in which they posted, or the reverse.
func (e *endpoint) pending(opContext uintptr) *operation {
	d := e.domain
	for distance := 0; opContext != 0 && distance < len(d.ops); distance++ {
		for _, id := range [...]int{d.lastFound + distance, d.lastFound - distance} {
			if id < 0 || id >= len(d.ops) {
				continue
			}
			if o := d.ops[id]; o.endpoint == e && o.entry.context == opContext && !o.ended {
				d.lastFound = id
				return o
			}
		}
	}
	return nil
}
