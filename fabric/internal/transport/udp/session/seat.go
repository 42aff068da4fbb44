package session

import (
	"encoding/binary"
	"errors"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/xdprma"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// receiveDirectRequest answers what the XDP program has not: a request that is
// refused, or that came by another queue or without the program.
func (s *Session) receiveDirectRequest(now mono.Time, packet []byte, a *netio.Arrival) (work bool) {
	var r wire.Request
	if err := r.ParseDirect(packet); err != nil || s.host.Secret != nil {
		s.dropDirect(err)
		return false
	}
	// The peer will turn to the stream, which deals with each of these.
	if s.notePause(now); s.life.challenging {
		s.host.Drops[DropPaused]++
		return false
	}
	if s.state != open || !s.admitted || a.Remote != s.remote || !s.mayCarryData() {
		s.host.Drops[DropUnknownSession]++
		return false
	}
	s.countReceived(a)
	if s.life.worked = true; s.lease.dormant {
		s.Stir()
	}
	var word [region.WordSize]byte
	answer := wire.DirectAnswer{Reply: s.serveOnce(&r, &word)}
	l := s.small
	if b := s.route.Buffer(l.via(), len(packet)); b != nil {
		build := func() { b = answer.Append(b[:0], s.id.Other(), l.id.Flag()) }
		if region.Guard(build) != region.OK {
			answer.Verdict, answer.Data = region.Faulted, nil
			build()
		}
		s.route.Commit(len(b))
		s.countSent(l.via(), 1)
	}
	return true
}

// serveRepeat answers an atomic that went direct first.
func (s *Session) serveRepeat(body []byte) error {
	var r wire.Request
	err := r.ParseRepeat(body)
	if err == nil && !s.overdrawn() {
		var word [region.WordSize]byte
		s.reply(wire.Done, s.serveOnce(&r, &word))
	}
	return err
}

// serveOnce carries out a request of which there may be other copies.
func (s *Session) serveOnce(r *wire.Request, word *[region.WordSize]byte) wire.Reply {
	memory, verdict := s.resolve(r)
	if r.Kind == wire.Read {
		return wire.Reply{Op: r.Op, Verdict: verdict, Data: memory}
	}
	found, ok := uint64(0), false
	verdict = max(verdict, region.Guard(func() { found, ok = xdprma.Once(s.route.Entry(), r, memory) }))
	if !ok {
		// If the key is good, the operation is long over and nobody reads this.
		return wire.Reply{Op: r.Op, Verdict: max(verdict, region.BadKey)}
	}
	return wire.Reply{Op: r.Op, Data: binary.LittleEndian.AppendUint64(word[:0], found)}
}

// dropDirect counts a direct packet that cannot be read, or that came under a Secret.
func (s *Session) dropDirect(err error) {
	switch {
	case s.host.Secret != nil:
		s.host.Drops[DropAuth]++
	case errors.Is(err, wire.ErrChecksum):
		s.host.Drops[DropChecksum]++
	default:
		s.host.Drops[DropMalformed]++
	}
}
