package xdprma

import (
	"encoding/binary"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/region"
)

// Answer is the XDP program's responder in Go: the simulator's hosts run it, and
// the program is tested against it. It returns the reply to a packet, going by
// the chunks alone, or nil if the packet is left to the process. s is the entry of
// a session whose lease lets the program answer.
func Answer(chunks [][]byte, s *bpf.Session, packet []byte) []byte {
	var r wire.Request
	h, err := wire.ParseHeader(packet)
	if len(chunks) == 0 || err != nil || h.Type != wire.DirectRequest || h.Flags&wire.ToSocket != 0 || r.Parse(packet) != nil {
		return nil
	}
	e := &tablesAt(chunks[0]).regions[r.Ref.Entry()]
	if e.state.Load()&regionOpen == 0 || e.id != r.Ref.ID || e.token != r.Ref.Token ||
		region.Check(e.length, region.Access(e.rights), r.Offset, uint64(r.Length), r.Kind.Needs()) != region.OK {
		return nil
	}
	data := chunks[e.chunk][e.start+r.Offset:][:r.Length]
	if r.Kind != wire.Read {
		found, ok := Once(s, &r, data)
		if !ok {
			return nil
		}
		data = binary.LittleEndian.AppendUint64(nil, found)
	}
	answer := wire.Reply{Op: r.Op, Data: data, ByProgram: true}
	return answer.Append(nil, h.Session.Other(), 0)
}

// Once applies the atomic r to word, unless the program or an earlier call has.
// word is nil if r is refused now, as it may not have been then. It reports
// false if r has had no effect, or is older than the session's latest atomic.
func Once(s *bpf.Session, r *wire.Request, word []byte) (found uint64, ok bool) {
	if word == nil {
		return s.Once(r.Op, nil)
	}
	return s.Once(r.Op, func() uint64 {
		if r.Kind == wire.FetchAdd {
			return region.FetchAdd(word, r.Operand)
		}
		return region.CompareSwap(word, r.Expect, r.Operand)
	})
}
