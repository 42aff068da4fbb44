//go:build linux

package faults

import (
	"errors"
	"io"
	"net"
	"os/exec"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestMillionMessagesBypassTheKernelWhichGoesOnWorking(t *testing.T) {
	messages := func(s *side) int { return s.Count(1_000_000) }
	multiproc.RunAll(t, []multiproc.Setup{xdp}, multiproc.Test{
		Long: true,
		Prepare: func(t testing.TB, nw *lab.Network) {
			labtest.NeedTool(t, "ping")
			start := time.Now()
			t.Cleanup(func() {
				// The handshake, and each second four keepalives and four answers each way, with their retries.
				few := 60 + uint64(32*time.Since(start).Seconds())
				for _, h := range nw.Hosts {
					c, err := h.UDPCounters()
					labtest.Must(t, err)
					if t.Logf("%s: %+v", h.Name, c); c.In+c.Out+c.NoPorts+c.InErrors > few {
						t.Error("the kernel's UDP carried messages")
					}
				}
			})
		},
		Sides: multiproc.Sides{func(s *side) {
			s.Listen()
			tcp, err := net.Listen("tcp", s.E.Addr()) // the very port that is steered for UDP
			s.Must(err)
			s.Go(2, func(worker int) {
				if worker == 1 {
					conn, err := tcp.Accept()
					s.Must(err)
					_, err = conn.Write(pattern(1, mib))
					s.Must(errors.Join(err, conn.Close()))
					return
				}
				buf := make([]byte, 64)
				for i := range messages(s) {
					m, err := s.E.Recv(s.Ctx, multiproc.Any, buf)
					s.Must(err)
					multiproc.Equal(s, "the message's number", m.Data, uint64(i))
				}
			})
		}, func(s *side) {
			p, data := s.Dial(), make([]byte, 64)
			s.Go(3, func(worker int) {
				switch worker {
				case 0:
					count := messages(s)
					pipeline(s, 256, func(i int) (fabric.Op, bool) {
						return fabric.Op{Kind: fabric.OpSend, Peer: p, Data: uint64(i), Buf: data}, i < count
					}, func(c fabric.Completion) { s.Must(c.Err) })
				case 1:
					conn, err := net.Dial("tcp", p.Addr())
					s.Must(err)
					got, err := io.ReadAll(conn)
					s.Must(err)
					s.Same("what TCP carried", got, pattern(1, mib))
				case 2:
					host, _, _ := net.SplitHostPort(p.Addr())
					if out, err := exec.Command("ping", "-c", "3", "-i", "0.05", "-w", "30", host).CombinedOutput(); err != nil {
						s.Errorf("ping: %v\n%s", err, out)
					}
				}
			})
		}},
	})
}

func TestClosedPortIsRefusedByTheFirstAnswer(t *testing.T) {
	run(t, multiproc.Test{
		Prepare: func(t testing.TB, nw *lab.Network) {
			t.Cleanup(func() {
				// A dialer that was kept from running may have asked again before it read the answer.
				c, err := nw.Hosts[0].UDPCounters()
				if err != nil || c.NoPorts < 1 || c.NoPorts > 3 {
					t.Errorf("%d packets met the closed port (%v)", c.NoPorts, err)
				}
			})
		},
		Sides: multiproc.Sides{func(s *side) { s.Say("host", s.IP) }, func(s *side) {
			s.Open()
			host := multiproc.Hear[string](s, "host")
			_, err := s.E.Connect(s.Ctx, host, nil)
			s.Refused(err, fabric.ErrRefused, "nothing listens at "+host+":7640")
		}},
	})
}
