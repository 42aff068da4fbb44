package fabric

import (
	"maps"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// completions is what a Queue has yet to hand over. Each has a position, which
// counts from the queue's first.
type completions struct {
	taken uint64
	ended container.Queue[Completion]

	// Nothing bounds how often a program posts to a full queue, so refusals are kept
	// as runs. Beyond maxQueued runs they are only counted, until that is reported.
	runs    container.Queue[refusals]
	refused int
	overrun uint64

	// failed holds each peer's latest failed write. Those that have been taken are
	// swept out once sweepAt have been.
	failed  map[*engine.Peer]failedWrite
	sweepAt uint64
}

// refusals is a run of operations that never started, and that differ only in
// their IDs, by a constant step.
type refusals struct {
	position, count uint64
	id, step        uint64
	kind            OpKind
	peer            *Peer
	err             error
}

type failedWrite struct {
	position uint64
	err      error // for the messages that follow it
}

func (c *completions) len() int { return c.ended.Len() + c.refused }

// next is the position of the next completion to be added.
func (c *completions) next() uint64 { return c.taken + uint64(c.len()) }

// refuse adds the completion of an operation that never started.
func (c *completions) refuse(op *Op, peer *Peer, err error) {
	if n := c.runs.Len(); n > 0 && c.overrun == 0 {
		r := c.runs.At(n - 1)
		if r.count == 1 {
			r.step = op.ID - r.id
		}
		//nolint:errorlint // the same value, not the same kind
		if r.position+r.count == c.next() && r.id+r.count*r.step == op.ID && r.kind == op.Kind && r.peer == peer && r.err == err {
			r.count++
			c.refused++
			return
		}
	}
	if c.runs.Len() == maxQueued || c.overrun > 0 {
		c.overrun++
		return
	}
	c.runs.Push(refusals{position: c.next(), count: 1, id: op.ID, kind: op.Kind, peer: peer, err: err})
	c.refused++
}

// noteFailedWrite says that the last completion added is that of a failed write to p.
func (c *completions) noteFailedWrite(p *engine.Peer, cause error) {
	if c.failed == nil {
		c.failed = map[*engine.Peer]failedWrite{}
	}
	c.failed[p] = failedWrite{c.next() - 1, engine.AfterFailedWrite(cause)}
}

// afterFailedWrite returns why no message may go to p, if a failed write's completion is yet to be taken.
func (c *completions) afterFailedWrite(p *engine.Peer) error {
	if w := c.failed[p]; w.position >= c.taken {
		return w.err
	}
	return nil
}

// take moves completions to into. An overrun is reported after all that preceded it.
func (c *completions) take(into []Completion) (n int, err error) {
	if c.overrun > 0 && c.len() == 0 {
		err = transport.Faultf(ErrLimit, "the last %d operations posted were refused and have no completion, as the queue was far over its limit of %d",
			c.overrun, maxQueued).Try("take completions before posting more")
		c.overrun = 0
		return 0, err
	}
	for n < len(into) && c.runs.Len() > 0 {
		r := c.runs.At(0)
		if ahead := r.position - c.taken - uint64(n); ahead > 0 {
			n += c.ended.Drain(into[n:][:min(ahead, uint64(len(into)-n))])
			continue
		}
		into[n] = Completion{ID: r.id, Kind: r.kind, Err: opError(engine.Kind(r.kind), r.peer, r.err, false)}
		n++
		c.refused--
		if r.position, r.count, r.id = r.position+1, r.count-1, r.id+r.step; r.count == 0 {
			c.runs.Drop()
			c.runs.Trim()
		}
	}
	n += c.ended.Drain(into[n:])
	if c.taken += uint64(n); len(c.failed) > 0 && c.taken >= c.sweepAt {
		maps.DeleteFunc(c.failed, func(_ *engine.Peer, w failedWrite) bool { return w.position < c.taken })
		c.sweepAt = c.next()
	}
	return n, nil
}
