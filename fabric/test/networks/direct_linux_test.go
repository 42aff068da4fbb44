package networks

import (
	"bytes"
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

// expectDirect reads what it has written until the peer's XDP program has answered.
func (c *client) expectDirect() {
	c.t.Helper()
	ctx := bounded(c.t)
	labtest.Must(c.t, c.round())
	for before := c.Stats().Direct; c.Stats().Direct == before; time.Sleep(time.Millisecond) {
		labtest.Must(c.t, c.Read(ctx, c.key, 4000, c.back[:255]))
		if !bytes.Equal(c.back[:255], c.out[4000:][:255]) {
			c.t.Fatal("what was read differs from what was written")
		}
	}
}

func TestTheProgramAnswersForAnUnprivilegedProcess(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		const member = 61001 // need not exist on the machine
		nw := labtest.Routed(t, 2, lab.LinkOptions{})
		a, b, cfg := nw.Hosts[0], nw.Hosts[1], agent.Config{Interface: lab.Interface, XDPGroup: "61001"}
		up(t, a.Namespace, lab.Interface)
		first := upAs(t, b.Namespace, cfg)
		child := labtest.Spawn(t, b.Namespace, lab.StartOptions{User: &syscall.Credential{Uid: member, Gid: member}}, "serve")
		port := netip.MustParseAddrPort(child.ReadLine()).Port()
		c := connect(t, open(t, a.Namespace, fabric.Config{}), netip.AddrPortFrom(addr(b), port).String())
		c.expectDirect()
		if first.Status().Packets.Answered == 0 {
			t.Error("the agent counts no answer")
		}

		// The memory outlasts the agent, and the next one serves it again.
		first.Close()
		labtest.Must(t, c.Read(bounded(t), c.key, 0, c.back[:64]))
		upAs(t, b.Namespace, cfg)
		c.expectDirect()
	})
}

func TestTheProgramRefusesWhatTheProcessWould(t *testing.T) {
	t.Parallel()
	a, b := upAll(t, labtest.Pair(t, lab.LinkOptions{}))
	target, ctx := server(t, b.Namespace, "auto"), bounded(t)
	c := dial(t, a.Namespace, "auto", b.IPv4)
	c.expectDirect()
	closed, err := target.Alloc(8, rma.Atomic)
	labtest.Must(t, errors.Join(err, closed.Close()))
	successor, err := target.Alloc(8, rma.Atomic)
	labtest.Must(t, err)
	if _, err := c.FetchAdd(ctx, closed.Key(), 0, 1); !errors.Is(err, rma.ErrBadKey) || successor.Bytes()[0] != 0 {
		t.Errorf("with a stale key: %v", err)
	}
	c.expectDirect()
}

// In native mode a veth delivers XDP_TX only if its other end has a program too.
func TestADeviceThatDoesNotDeliverAnswers(t *testing.T) {
	t.Parallel()
	nw := labtest.Routed(t, 2, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	up(t, a.Namespace, lab.Interface)
	upAs(t, b.Namespace, agent.Config{Interface: lab.Interface, Mode: agent.Native})
	word, err := server(t, b.Namespace, "auto").Alloc(8, rma.Atomic)
	labtest.Must(t, err)
	c, ctx := dial(t, a.Namespace, "auto", b.IPv4), bounded(t)
	for i := uint64(0); !strings.Contains(c.Path().Why, "XDP_TX"); i++ {
		if found, err := c.FetchAdd(ctx, word.Key(), 0, 1); err != nil || found != i {
			t.Fatalf("addition %d found %d: %v", i, found, err)
		}
		if c.Stats().Direct > 0 {
			t.Skip("this kernel delivers them")
		}
	}
}
