package xdprma

import (
	"net/netip"
	"runtime"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// Seat enters a session, which is served from its first Renew on. It returns nil
// if there are no tables yet, or if the id's bucket is full.
func (a *Arena) Seat(id wire.SessionID, peer netip.AddrPort) *Seat {
	s := a.tables.Load().findSeat(id, 0)
	if s != nil {
		s.take()
		s.session, s.op, s.result = uint64(id), 0, 0
		s.leave()
		s.Move(peer)
	}
	return s
}

// findSeat returns the seat in id's bucket that holds the session given.
func (t *tables) findSeat(id, holding wire.SessionID) *Seat {
	if t == nil || id == 0 {
		return nil
	}
	bucket := &t.seats[id>>1%buckets]
	for i := range bucket {
		if bucket[i].session == uint64(holding) {
			return &bucket[i]
		}
	}
	return nil
}

// Renew lets the program serve the seat's session until the time given.
func (a *Arena) Renew(s *Seat, until mono.Time) { s.expiry.Store(uint64(a.epoch + int64(until))) }

func (s *Seat) take() {
	for !s.lock.CompareAndSwap(0, 1) {
		runtime.Gosched()
	}
}

func (s *Seat) leave() { s.lock.Store(0) }

// Move sets the one address whose requests are served.
func (s *Seat) Move(peer netip.AddrPort) {
	s.take()
	defer s.leave()
	s.address, s.port = peer.Addr().As16(), peer.Port()
}

// Free gives the seat up. Once it returns, the program serves its session no more.
func (s *Seat) Free() {
	s.take()
	defer s.leave()
	s.session = 0
	s.expiry.Store(0)
}

// Once applies the atomic r to word, unless the program or an earlier call has.
// word is nil if r is refused now, as it may not have been then. It reports
// false if r has had no effect, or is older than the session's latest atomic.
func (s *Seat) Once(r *wire.Request, word []byte) (found uint64, ok bool) {
	s.take()
	defer s.leave()
	switch {
	case r.Op == s.op:
		return s.result, true
	case r.Op < s.op || word == nil:
		return 0, false
	case r.Kind == wire.FetchAdd:
		s.result = region.FetchAdd(word, r.Operand)
	default:
		s.result = region.CompareSwap(word, r.Expect, r.Operand)
	}
	s.op = r.Op
	return s.result, true
}
