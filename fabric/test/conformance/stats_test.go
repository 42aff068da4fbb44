//go:build linux

package conformance

import (
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
)

// Memory from Alloc is served by the XDP program, from shared memory or by hardware where it can be.
func TestBothSidesCountEveryOperationOnce(t *testing.T) {
	const (
		rounds, long = 20, 100 * kib
		accesses     = 7 * rounds
		out, in      = rounds * (64 + long + 100 + 10 + 64 + long), rounds * (64 + long + 30)
	)
	run(t, func(s *side) {
		s.Listen()
		r, err := s.E.Alloc(long, all)
		s.Must(err)
		s.Say("key", r.Key())
		for range 3 * rounds {
			_, err := s.E.Recv(s.Ctx, anything, make([]byte, long))
			s.Must(err)
		}
		s.Eventually("every access is counted", func() bool { return s.E.Stats().Served >= accesses+rounds })
		s.Say("counted")
		direct := multiproc.Hear[uint64](s, "closed")
		multiproc.Equal(s, "the target's counts", s.E.Stats().Activity, fabric.Activity{
			MessagesReceived: 3 * rounds, Served: accesses + rounds + 1, ServedDirect: direct, BytesSent: in + 8, BytesReceived: out,
		})
	}, func(s *side) {
		s.Warm = false // whose writes would count; bulk moves to TCP in mid-test
		p, key, buf := s.Dial(), s.Key("key"), make([]byte, long)
		for range rounds {
			for _, n := range []int{64, long} {
				s.Must(p.Write(s.Ctx, key, 0, buf[:n]))
				s.Must(p.Read(s.Ctx, key, 0, buf[:n]))
				s.Send(p, 0, buf[:n])
			}
			s.Must(p.WriteNotify(s.Ctx, key, 0, buf[:100], 0, buf[:10]))
			s.FetchAdd(p, key, 0, 1)
			s.Must(p.ReadMany(s.Ctx, []fabric.Piece{{Buf: buf[:10], Key: key}, {Buf: buf[10:30], Key: key, Offset: 50}}))
		}
		s.Await("counted")
		s.Must(p.Read(s.Ctx, key, 0, buf[:8])) // which only the close can tell of
		s.Must(p.Close())
		got := s.E.Stats()
		s.Say("closed", got.Direct)
		multiproc.Equal(s, "the initiator's counts", got.Activity, fabric.Activity{
			MessagesSent: 3 * rounds, Accesses: accesses + 1, BytesSent: out, BytesReceived: in + 8,
		})
	})
}
