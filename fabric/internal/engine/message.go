package engine

import (
	"sync"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// message has arrived and has not been received.
type message struct {
	from      *Peer
	tag, data uint64
	length    int
	order     uint64 // its place among all messages, and its name when claimed
	arrived   mono.Time
	buffer    *container.Buffer // nil if the message has no bytes here

	// A rendezvous request has a number, which is never zero, and no payload.
	number    uint64
	ref       region.Ref
	scratch   [1]byte // is read in place of nothing
	gathered  bool
	fetching  bool
	withdrawn bool
	claimed   bool

	allLink, peerLink, tagLink, peerTagLink container.Link[message]
}

var messages = sync.Pool{New: func() any { return new(message) }}

func (p *Peer) newMessage(tag, data uint64, payload []byte) *message {
	m := messages.Get().(*message)
	m.from, m.tag, m.data, m.length, m.order = p, tag, data, len(payload), p.engine.next()
	m.arrived = p.engine.now
	if len(payload) > 0 {
		m.buffer = container.NewBuffer(len(payload))
		m.buffer.Bytes = append(m.buffer.Bytes, payload...)
	}
	return m
}

func (m *message) payload() []byte {
	if m.buffer == nil {
		return nil
	}
	return m.buffer.Bytes
}

func (m *message) describe() Message {
	return Message{From: m.from, Tag: m.tag, Data: m.data, Len: m.length}
}

func (m *message) unlink() {
	m.allLink.Remove()
	m.peerLink.Remove()
	m.tagLink.Remove()
	m.peerTagLink.Remove()
}

// discard frees m and its credit.
func (m *message) discard() {
	p, n := m.from, len(m.payload())
	m.unlink()
	if m.claimed {
		delete(p.service.claims, m.order)
	}
	if m.number != 0 {
		delete(p.rendezvous, m.number)
	}
	if m.buffer != nil {
		m.buffer.Free()
	}
	m.from, m.buffer, m.number, m.withdrawn, m.claimed = nil, nil, 0, false, false
	messages.Put(m)
	p.refund(n + overhead)
}

// dropMessages discards p's rendezvous requests, which can no longer be read, or all its messages.
// Those being fetched go when their reads end.
func (p *Peer) dropMessages(all bool) {
	for _, list := range []*container.List[message]{&p.unreceived, &p.claimed} {
		for m := range list.All {
			if (all || m.number != 0) && !m.fetching {
				m.discard()
			}
		}
	}
}
