package tcp

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

const (
	// minDemand is how much long data makes a connection worth its making.
	minDemand = 256 << 10
	// listenAgainAfter is how much more must pass before a listener that failed is tried again.
	listenAgainAfter = 64 << 20
	// maxSessionSubflows bounds those of one session.
	maxSessionSubflows = 32
)

type noticeKind = byte

const (
	// noticeWant asks the session's listener for an offer.
	noticeWant noticeKind = iota + 1
	// noticeOffer has the id, the key, the port, and 16 bytes for the address of each rail.
	noticeOffer
	// noticeWritten has a subflow's number, and 8 bytes that count what was written to it.
	noticeWritten
	// noticeRetired has a subflow's number, a reasonKind, an errno, and whether chunks may be lost.
	// With the number zero it says why there is no offer.
	noticeRetired
	// noticeRead is noticeWritten for what was read.
	noticeRead

	countSize = 1 + 4 + 8
	offerSize = 1 + len(sessionID{}) + len(sessionKey{}) + 2
)

func appendCount(b []byte, kind noticeKind, number uint32, count uint64) []byte {
	return le.AppendUint64(le.AppendUint32(append(b, kind), number), count)
}

// bulk is one session's subflows. It is a transport.BulkConn.
type bulk struct {
	t      *Transport
	conn   transport.Conn
	events transport.BulkEvents
	dialer bool
	// asked is set once this side has sent its want or its offer, and agreed once there is a key.
	asked, agreed, closed bool
	demand                int
	id                    sessionID
	key                   sessionKey

	subflows []*subflow
	rails    []*rail // the dialer's
	// lastNumber is the highest of a subflow. At the listener bit i of taken stands for the one i below it.
	lastNumber uint32
	taken      uint64
	why        reason
	traffic    transport.Traffic
}

// Attach implements transport.Bulk.
func (t *Transport) Attach(conn transport.Conn, dialed bool, ev transport.BulkEvents) transport.BulkConn {
	if _, onNetwork := conn.(transport.Movable); !onNetwork {
		return nil
	}
	b := &bulk{t: t, conn: conn, events: ev, dialer: dialed}
	if t.off {
		b.asked, b.why = true, reason{kind: declined}
	}
	return b
}

func (b *bulk) Demand(n int) {
	switch b.demand = min(b.demand+n, minDemand); {
	case b.demand < minDemand || b.closed:
	case b.agreed:
		b.dial()
	case b.asked:
	case b.dialer:
		b.asked = true
		b.events.Tell([]byte{noticeWant})
	default:
		b.offer()
	}
}

// offer tells the session's dialer where to connect.
func (b *bulk) offer() {
	t := b.t
	if b.asked = true; t.listeners == nil {
		if err := t.listen(); err != nil {
			b.refuse(failure(cannotListen, err))
			b.asked, b.demand = false, -listenAgainAfter
			return
		}
	}
	_, _ = rand.Read(b.id[:]) // never fails
	_, _ = rand.Read(b.key[:])
	b.agreed, t.offers[b.id] = true, b
	notice := le.AppendUint16(slices.Concat([]byte{noticeOffer}, b.id[:], b.key[:]), t.port)
	for _, r := range t.rails {
		ip := r.prefix.Addr().As16()
		notice = append(notice, ip[:]...)
	}
	b.events.Tell(notice)
}

func failure(kind reasonKind, err error) reason {
	r := reason{kind: kind}
	errors.As(err, &r.errno)
	return r
}

func (b *bulk) refuse(why reason) {
	b.note(why)
	b.tellRetired(0, why, false)
}

func (b *bulk) tellRetired(number uint32, why reason, lost bool) {
	notice := append(le.AppendUint32([]byte{noticeRetired}, number), byte(why.kind), byte(why.errno), 0)
	if lost {
		notice[len(notice)-1] = 1
	}
	b.events.Tell(notice)
}

// note keeps why for Describe, and logs each new kind of trouble.
func (b *bulk) note(why reason) {
	if why.kind > unknownSubflow && !b.Ready() {
		b.why = why
	}
	if why.kind > declined && why.kind != b.t.logged && !b.closed {
		b.t.logged = why.kind
		b.t.cfg.Logger.Warn("xfab: bulk has lost TCP, or a rail", "peer", b.conn.Info().Remote, "why", why.String())
	}
}

func (b *bulk) Told(notice []byte) bool {
	if len(notice) == 0 {
		if !b.t.off {
			b.why = reason{kind: declined, theirs: true}
		}
		return true
	}
	b.t.readClock() // This comes from another transport's Poll.
	switch kind, body := notice[0], notice[1:]; {
	case b.closed:
	case b.t.off:
		b.events.Tell(nil)
	case kind == noticeWant && !b.dialer:
		if !b.asked && b.demand >= 0 { // It is below zero for a while after a failure to listen.
			b.offer()
		}
	case kind == noticeOffer && b.dialer && !b.agreed && len(notice) >= offerSize && (len(notice)-offerSize)%16 == 0:
		b.id, b.key = sessionID(body), sessionKey(body[len(b.id):])
		var rails []netip.Addr
		for ip := range slices.Chunk(notice[offerSize:], 16) {
			rails = append(rails, netip.AddrFrom16([16]byte(ip)).Unmap())
		}
		b.asked, b.agreed = true, true
		b.planRails(le.Uint16(notice[offerSize-2:]), rails)
		b.Demand(minDemand)
	case kind == noticeRead && len(notice) == countSize:
		if f := b.find(le.Uint32(body)); f != nil {
			f.out.read = le.Uint64(body[4:])
		}
	case kind == noticeWritten && len(notice) == countSize:
		if f := b.find(le.Uint32(body)); f != nil {
			f.expect(le.Uint64(body[4:]))
		} else {
			b.tellRetired(le.Uint32(body), reason{kind: unknownSubflow}, false)
		}
	case kind == noticeRetired && len(body) == 7:
		why := reason{reasonKind(body[4]), syscall.Errno(body[5]), true}
		if f := b.find(le.Uint32(body)); f != nil {
			f.retire(why)
		} else if why.kind == idle {
			b.tellRetired(le.Uint32(body), reason{kind: unknownSubflow}, false) // It waits for this side to close.
		} else if why.kind != wasReset { // which may only echo this side's closing
			b.note(why)
		}
		if body[6] != 0 && !b.closed {
			b.events.Lost()
		}
	default:
		return false
	}
	return true
}

func (b *bulk) find(number uint32) *subflow {
	if at := slices.IndexFunc(b.subflows, func(f *subflow) bool { return f.number == number }); at >= 0 {
		return b.subflows[at]
	}
	return nil
}

// takeNumber reports whether no hello has had that number before, so that one cannot be replayed.
func (b *bulk) takeNumber(number uint32) bool {
	if number > b.lastNumber {
		b.taken, b.lastNumber = b.taken<<(number-b.lastNumber), number
	}
	bit, before := uint64(1)<<(b.lastNumber-number), b.taken
	b.taken |= bit
	return b.taken != before
}

func (b *bulk) Ready() bool {
	return slices.ContainsFunc(b.subflows, func(f *subflow) bool { return f.open })
}

func (b *bulk) Retry() {
	b.t.expecting = true
	for _, f := range b.subflows {
		if f.open {
			f.out.retry()
			f.in.retry()
		}
	}
}

func (b *bulk) Revoke(owner any) {
	for _, f := range b.subflows {
		f.out.revoke(owner)
		f.in.revoke(owner)
	}
}

func (b *bulk) Close() {
	b.closed = true
	for len(b.subflows) > 0 {
		b.subflows[0].close()
	}
	if b.conn, b.rails = nil, nil; b.t.offers[b.id] == b {
		delete(b.t.offers, b.id)
	}
}

func (b *bulk) Describe(info *transport.ConnInfo) {
	info.Add(b.traffic)
	var why string
	switch down := slices.IndexFunc(b.rails, func(r *rail) bool { return r.why.kind > unknownSubflow }); {
	case !b.Ready() && b.why.kind != noReason && !b.closed:
		why = fmt.Sprintf("bulk goes with the messages, as %v", b.why)
	case !b.Ready() && (!b.closed || b.traffic == transport.Traffic{}):
	case down >= 0:
		why = fmt.Sprintf("the rail to %v is out of use, as %v", b.rails[down].remote, b.rails[down].why)
		fallthrough
	default:
		info.Bulk = "tcp"
		for _, f := range b.subflows {
			if f.out.stagingErr != nil && why == "" {
				why = fmt.Sprintf("bulk leaves by sendmsg, which is slower (%v)", f.out.stagingErr)
			}
		}
	}
	if info.Why != "" && why != "" {
		info.Why += "; "
	}
	info.Why += why
}

// Copies implements transport.Bulk.
func (t *Transport) Copies() int { return t.runnable.Len() }

// NextCopy implements transport.Bulk.
func (t *Transport) NextCopy(most int) transport.Copy {
	t.readClock()
	for next := t.runnable.First(); next != nil; next = t.runnable.First() {
		next.most = most
		if next.link.Remove(); next.copier.prepare() {
			next.link.Remove() // The engine may have called Retry meanwhile.
			next.running, next.possible, t.activeAt = true, false, t.now
			return next.copier
		}
	}
	return nil
}
