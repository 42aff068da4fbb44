package engine

import (
	"encoding/binary"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// The target's engine never sees an access that a transport carries out: by the XDP
// program, from shared memory or in hardware. So the initiator reports those.

// reportEvery is how long accesses are gathered for one served frame.
const reportEvery = 100 * time.Millisecond

type offloaded struct {
	// untold counts, as the peer will, what it has not been told of.
	untold Counts
	// direct is the connection's count of direct accesses at the last report.
	direct uint64
	report timer
}

// started counts the n bytes of an access of this side's, of the kind that needs the given right.
func (c *Counts) started(need region.Access, n int) {
	switch need {
	case region.Write:
		c.BytesSent += uint64(n)
	case region.Read:
		c.BytesReceived += uint64(n)
	}
}

// served counts some accesses of the peer's, of n bytes together.
func (c *Counts) served(need region.Access, accesses, n int) {
	switch c.Served += uint64(accesses); need {
	case region.Write:
		c.BytesReceived += uint64(n)
	case region.Read:
		c.BytesSent += uint64(n)
	}
}

// noteOffloaded counts an access that the transport has carried out.
func (p *Peer) noteOffloaded(verb transport.Verb, n int) {
	p.observe()
	if p.untold.served(verb.Needs(), 1, n); p.report.Item == nil {
		p.engine.startTimer(&p.report, reportEvery, p.reportWhenFree)
	}
}

func (p *Peer) reportWhenFree() {
	if p.state == open && p.blocked {
		p.engine.startTimer(&p.report, reportEvery, p.reportWhenFree)
	} else if p.state == open {
		p.reportOffloaded()
	}
}

// reportOffloaded also goes before a close frame.
func (p *Peer) reportOffloaded() {
	if p.observations == nil || p.untold.Served == 0 {
		return
	}
	c, direct := &p.untold, p.conn.Info().Direct
	c.ServedDirect, p.direct = min(direct-p.direct, c.Served), direct
	var body []byte
	for _, n := range c.reported() {
		body = binary.AppendUvarint(body, *n)
	}
	*c = Counts{}
	p.queueFrame(&frame{kind: frameServed, body: body})
}

func (p *Peer) onServed(f *frame) {
	r := fieldReader{rest: f.body}
	var more Counts
	for _, n := range more.reported() {
		*n = r.uvarint()
	}
	if r.short {
		p.violated(cutShort)
	} else if !p.messagesOnly {
		p.counts.Add(more)
	}
}

// reported lists the fields of a served frame.
func (c *Counts) reported() [4]*uint64 {
	return [...]*uint64{&c.Served, &c.ServedDirect, &c.BytesSent, &c.BytesReceived}
}
