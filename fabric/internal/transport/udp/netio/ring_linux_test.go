package netio

import (
	"bytes"
	"testing"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func byRing(p *Path) bool { return p.Receives && p.RingOnly }

// eachRing runs test on a flow whose dialer has a ring, fed by each of the programs.
func eachRing(t *testing.T, test func(t *testing.T, a, b *lab.Host, served *agent.Agent, f *flow)) {
	t.Parallel()
	for _, mode := range []string{agent.Generic, agent.TC} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			nw := labtest.Pair(t, lab.LinkOptions{})
			a, b := nw.Hosts[0], nw.Hosts[1]
			served := startAgent(t, a, mode)
			open(t, a.Namespace, Config{Accepts: true}) // which takes any queue
			f := newFlow(t, open(t, a.Namespace, Config{}), b.IPv4, open(t, b.Namespace, Config{Mode: UDP}))
			test(t, a, b, served, f.await(t, "the ring", byRing))
		})
	}
}

func TestAFullRingSpillsToTheSocketAndGrows(t *testing.T) {
	eachRing(t, func(t *testing.T, _, _ *lab.Host, served *agent.Agent, f *flow) {
		const size, count = 1400, bpf.MinRing / 1400
		want := packetOf(f.routes[1], size)
		for range count {
			queue(t, f.routes[1], Frame, want)
		}
		f.ports[1].Flush()
		status, spilt := served.Status(), uint64(0)
		for _, got := range datagrams(t, f.ports[0], count) {
			if !bytes.Equal(got.Data, want) {
				t.Fatalf("got %x", got.Data)
			}
			if !got.Ring {
				spilt++
			}
		}
		var counted uint64
		for _, ring := range status.Rings {
			counted += ring.Overflows
		}
		if spilt == 0 || counted != spilt || status.Packets.RingFull != spilt {
			t.Errorf("%d packets came by the socket, and the agent says %+v", spilt, status)
		}
		f.await(t, "a larger ring", func(p *Path) bool {
			f.ports[0].Receive()
			return byRing(p) && f.ports[0].(*port).devices[0].lease.Ring.Size() == ringGrowth*bpf.MinRing
		})
		if !f.carry(t, 1, size).Ring {
			t.Error("the larger ring got nothing")
		}
	})
}

func TestRingWrapsAndWakes(t *testing.T) {
	eachRing(t, func(t *testing.T, _, _ *lab.Host, _ *agent.Agent, f *flow) {
		for size := 20; size <= 1472; size++ {
			if size%32 == 0 {
				f.renew(t)
			}
			if !f.carry(t, 1, size).Ring {
				t.Fatalf("%d bytes came by the socket", size)
			}
		}
	})
}

func TestARingGetsOnlyItsOwnLeasedSessions(t *testing.T) {
	eachRing(t, func(t *testing.T, a, b *lab.Host, _ *agent.Agent, f *flow) {
		other := newFlow(t, open(t, a.Namespace, Config{}), b.IPv4, f.ports[1]).await(t, "a second ring", byRing)
		f.renew(t)
		// One port's session, sent to the other port.
		queue(t, other.routes[1], Frame, packetOf(f.routes[1], 64))
		f.ports[1].Flush()
		if datagrams(t, other.ports[0], 1)[0].Ring || len(f.ports[0].Receive()) > 0 {
			t.Error("a ring got a packet of another port or session")
		}
		if !f.carry(t, 1, 64).Ring {
			t.Error("its own packet came by the socket")
		}
		if f.routes[0].Entry().Revoke(); f.carry(t, 1, 64).Ring {
			t.Error("the ring got a packet without a lease")
		}
	})
}
