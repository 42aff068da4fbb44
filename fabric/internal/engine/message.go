package engine

import (
	"math/bits"
	"sync"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/internal/region"
)

// message has arrived and has not been received.
type message struct {
	from      *Peer
	tag, data uint64
	length    int
	order     uint64 // its place among all messages, and its name when claimed
	payload   []byte

	// An offer has a number, which is never zero, and no payload.
	number    uint64
	ref       region.Ref
	scratch   [1]byte // is read in place of nothing
	fetching  bool
	withdrawn bool
	claimed   bool

	allLink, peerLink, tagLink, peerTagLink container.Link[message]
}

// messagePools keeps messages with their buffers, by size class.
var messagePools [8*8 + 2]sync.Pool

// sizeClass rounds n, which is at most MaxEager, up to one of eight steps in each doubling.
func sizeClass(n int) (class, size int) {
	const smallest = 64
	switch {
	case n == 0:
		return 0, 0
	case n <= smallest:
		return 1, smallest
	}
	shift := bits.Len(uint(n-1)) - 4
	steps := (n-1)>>shift + 1 // 9 to 16
	return 8*(shift-3) + steps - 7, steps << shift
}

func (p *Peer) newMessage(tag, data uint64, payload []byte) *message {
	class, size := sizeClass(len(payload))
	m, _ := messagePools[class].Get().(*message)
	if m == nil {
		m = &message{payload: make([]byte, 0, size)}
	}
	m.from, m.tag, m.data, m.length, m.order = p, tag, data, len(payload), p.engine.next()
	m.payload = append(m.payload, payload...)
	return m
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
	p, n := m.from, len(m.payload)
	m.unlink()
	if m.claimed {
		delete(p.service.claims, m.order)
	}
	if m.number != 0 {
		delete(p.offers, m.number)
	}
	m.from, m.payload, m.number, m.withdrawn, m.claimed = nil, m.payload[:0], 0, false, false
	class, _ := sizeClass(n)
	messagePools[class].Put(m)
	p.refund(n + overhead)
}

// dropMessages discards p's offers, which can no longer be read, or all its messages.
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
