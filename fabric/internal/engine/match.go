package engine

import (
	"github.com/xfab-io/xfab/fabric/internal/container"
)

// matcher pairs receives and messages, oldest first. No posted receive ever
// matches a waiting message.
//
// An arriving message costs one look-up for each shape of receive that is posted.
// A receive costs one look-up, or if it ignores bits a scan of the waiting messages.
type matcher struct {
	posted container.Index[Op]
	shapes []shape

	unreceived container.List[message]
	byTag      container.Index[message] // holds each twice: under its sender, and under anyPeer
	claims     map[uint64]*message
}

// anyPeer is no peer's id.
const anyPeer = 0

// shape is what some posted receives have in common.
type shape struct {
	ignore   uint64
	directed bool
	count    int
}

func (op *Op) matchKey() container.Key {
	key := container.Key{Group: anyPeer, Value: op.Tag &^ op.Ignore, Mask: op.Ignore}
	if op.Peer != nil {
		key.Group = op.Peer.id
	}
	return key
}

func (x *matcher) shapeOf(op *Op) int {
	for i := range x.shapes {
		if s := &x.shapes[i]; s.ignore == op.Ignore && s.directed == (op.Peer != nil) {
			return i
		}
	}
	x.shapes = append(x.shapes, shape{ignore: op.Ignore, directed: op.Peer != nil})
	return len(x.shapes) - 1
}

// listFor counts op as posted, and returns the list to which it must be added.
func (x *matcher) listFor(op *Op) *container.List[Op] {
	op.stage = matching
	x.shapes[x.shapeOf(op)].count++
	return x.posted.At(op.matchKey())
}

func (x *matcher) unpost(op *Op) {
	op.queueLink.Remove()
	i, last := 0, len(x.shapes)-1
	if last > 0 {
		i = x.shapeOf(op)
	}
	if x.shapes[i].count--; x.shapes[i].count == 0 {
		x.shapes[i] = x.shapes[last]
		x.shapes = x.shapes[:last]
	}
}

// findReceive returns the oldest posted receive that takes a message, or nil.
func (x *matcher) findReceive(from *Peer, tag uint64) *Op {
	var oldest *Op
	for _, s := range x.shapes {
		key := container.Key{Group: anyPeer, Value: tag &^ s.ignore, Mask: s.ignore}
		if s.directed {
			key.Group = from.id
		}
		if op := x.posted.First(key); op != nil && (oldest == nil || op.order < oldest.order) {
			oldest = op
		}
	}
	return oldest
}

func olderMessage(a, b *message) bool { return a.order < b.order }

// keep makes m wait. One that a cancelled receive gives back regains its place.
func (x *matcher) keep(m *message) {
	x.unreceived.Insert(&m.allLink, m, olderMessage)
	m.from.unreceived.Insert(&m.peerLink, m, olderMessage)
	x.byTag.At(container.Key{Group: anyPeer, Value: m.tag}).Insert(&m.tagLink, m, olderMessage)
	x.byTag.At(container.Key{Group: m.from.id, Value: m.tag}).Insert(&m.peerTagLink, m, olderMessage)
}

// findMessage returns the oldest waiting message that matches, or nil.
func (x *matcher) findMessage(from *Peer, tag, ignore uint64) *message {
	list, group := &x.unreceived, uint64(anyPeer)
	if from != nil {
		list, group = &from.unreceived, from.id
	}
	switch {
	case list.Len() == 0:
		return nil
	case ignore == 0:
		return x.byTag.First(container.Key{Group: group, Value: tag})
	}
	for m := range list.All {
		if (m.tag^tag)&^ignore == 0 {
			return m
		}
	}
	return nil
}
