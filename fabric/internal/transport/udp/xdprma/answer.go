package xdprma

import (
	"encoding/binary"
	"net/netip"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// Answer is the XDP program's responder in Go: the simulator's hosts run it, and
// the program is tested against it. It returns the reply to a packet, going by
// the chunks alone, or nil if the packet is left to the process. epoch is as for NewArena.
func Answer(chunks [][]byte, epoch int64, now mono.Time, from netip.AddrPort, packet []byte) []byte {
	var r wire.Request
	h, err := wire.ParseHeader(packet)
	if len(chunks) == 0 || err != nil || h.Type != wire.DirectRequest || h.Lane() != wire.FastLane || r.ParseDirect(packet) != nil {
		return nil
	}
	t := tablesAt(chunks[0])
	s := t.findSeat(h.Session, h.Session)
	if s == nil || s.address != from.Addr().As16() || s.port != from.Port() || uint64(epoch+int64(now)) >= s.expiry.Load() {
		return nil
	}
	e := &t.regions[r.Ref.Entry()]
	if e.state.Load()&regionOpen == 0 || e.id != r.Ref.ID || e.token != r.Ref.Token ||
		region.Check(e.length, region.Access(e.rights), r.Offset, uint64(r.Length), r.Kind.Needs()) != region.OK {
		return nil
	}
	data := chunks[e.chunk][e.start+r.Offset:][:r.Length]
	if r.Kind != wire.Read {
		found, ok := s.Once(&r, data)
		if !ok {
			return nil
		}
		data = binary.LittleEndian.AppendUint64(nil, found)
	}
	answer := wire.DirectAnswer{Reply: wire.Reply{Op: r.Op, Data: data}, ByProgram: true}
	return answer.Append(nil, h.Session.Other(), 0)
}
