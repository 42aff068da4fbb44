//go:build verbs && linux && cgo

package verbs

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/internal/region"
	"github.com/xfab-io/xfab/rma"
)

// The tests of this file connect a device to itself. They cover what the
// conformance suite cannot see: the queues, the pools and the registrations.

func needDevice(t *testing.T) {
	if os.Getenv("XFAB_GUEST") == "" {
		t.Skip("needs Soft-RoCE; make test-vm runs it in a guest")
	}
}

// openEndpoint also checks that the endpoint, once closed, holds nothing.
func openEndpoint(t *testing.T, cfg fabric.Config) *fabric.Endpoint {
	t.Helper()
	needDevice(t)
	var a *adapter
	defer transport.Register(name, transport.Lookup(name))
	transport.Register(name, func(cfg transport.Config) (transport.Transport, error) {
		return rdma.Open(cfg, func(cfg transport.Config, worker *rdma.Worker, incoming func(rdma.Link) rdma.LinkEvents) (rdma.Device, error) {
			d, err := open(cfg, worker, incoming)
			if err == nil {
				a = d.(*device).adapters[0]
			}
			return d, err
		})
	})
	cfg.Backend, cfg.PeerTimeout = name, time.Minute
	ep, err := fabric.Open(cfg)
	labtest.Must(t, err)
	t.Cleanup(func() {
		_ = ep.Close() // the other side may have gone first
		held := a.small.Size - len(a.small.Free)*smallSize + a.large.Size - len(a.large.Free)*largeSize
		if a.outstanding != 0 || held != 0 || len(a.links)+len(a.pins.temporary)+len(a.pins.regions) != 0 {
			t.Errorf("left over: %d requests, %d bytes of buffers, %d links, %d registrations of transfers and %d of regions",
				a.outstanding, held, len(a.links), len(a.pins.temporary), len(a.pins.regions))
		}
	})
	return ep
}

func connect(t *testing.T, from, to *fabric.Endpoint) *fabric.Peer {
	t.Helper()
	peer, err := from.Connect(t.Context(), to.Addr(), nil)
	labtest.Must(t, err)
	return peer
}

func awaitAll(t *testing.T, queue *fabric.Queue, left int) {
	t.Helper()
	for done := make([]fabric.Completion, 64); left > 0; {
		n, err := queue.Wait(t.Context(), done)
		labtest.Must(t, err)
		for _, c := range done[:n] {
			labtest.Must(t, c.Err)
		}
		left -= n
	}
}

func noise(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b) // it never fails
	return b
}

func TestHostWithoutDeviceSaysSo(t *testing.T) {
	if devices, _ := os.ReadDir("/sys/class/infiniband"); len(devices) > 0 || ibv.Load() != nil {
		t.Skip("needs a host with the libraries and no RDMA device")
	}
	_, err := fabric.Open(fabric.Config{Backend: name})
	wantFault(t, err, fabric.ErrUnsupported, "this host has no RDMA device")
}

func TestBadConfigNamesTheChoices(t *testing.T) {
	taken := openEndpoint(t, fabric.Config{Listen: ":0", Device: "rxe0"})
	for _, cfg := range []fabric.Config{{Device: "lo"}, {Listen: "127.0.0.1:0"}} {
		cfg.Backend = name
		_, err := fabric.Open(cfg)
		wantFault(t, err, fabric.ErrInvalid, "rxe0")
	}
	_, err := fabric.Open(fabric.Config{Backend: name, Listen: taken.Addr()})
	wantFault(t, err, unix.EADDRINUSE, "in use")
	_, err = openEndpoint(t, fabric.Config{}).Connect(t.Context(), "10.77.0.2", nil) // on the guests' control network
	wantFault(t, err, fabric.ErrUnreachable, "leaves by no RDMA device")
}

func TestAnotherProgramIsToldApart(t *testing.T) {
	ep := openEndpoint(t, fabric.Config{})
	events, err := ibv.NewChannel()
	labtest.Must(t, err)
	defer events.Close()
	listener, err := events.NewID()
	labtest.Must(t, err)
	defer listener.Close()
	labtest.Must(t, listener.Bind(netip.AddrPortFrom(netip.MustParseAddrPort(ep.Addr()).Addr(), 0)))
	labtest.Must(t, listener.Listen(1))

	outcome := make(chan error)
	go func(addr string) {
		_, err := ep.Connect(context.Background(), addr, nil)
		outcome <- err
	}(listener.Local().String())
	for {
		select {
		case err := <-outcome:
			wantFault(t, err, fabric.ErrRefused, "not xfab")
			return
		case <-time.After(10 * time.Millisecond):
			if e, ok := events.Next(); ok {
				e.ID.Reject([]byte("go away"))
				e.ID.Close()
			}
		}
	}
}

func TestBuffersDoNotGrowWithPeers(t *testing.T) {
	server, client := openEndpoint(t, fabric.Config{Listen: ":0"}), openEndpoint(t, fabric.Config{})
	exchange := func() int {
		labtest.Must(t, connect(t, client, server).Send(t.Context(), 0, make([]byte, 1000)))
		_, err := server.Recv(t.Context(), fabric.Match{}, make([]byte, 1000))
		labtest.Must(t, err)
		return server.Stats().Buffered
	}
	first, last := exchange(), 0
	for range 32 {
		last = exchange()
	}
	if last-first >= 32*largeSize/4 {
		t.Errorf("one peer takes %d bytes, and 33 take %d", first, last)
	}
}

// The least budget leaves so few buffers that links wait for each other's.
func TestLinksShareScarceBuffers(t *testing.T) {
	server, client := openEndpoint(t, fabric.Config{Listen: ":0", Budget: 1 << 20}), openEndpoint(t, fabric.Config{Budget: 1 << 20})
	const peers, each = 6, 100
	sizes := []int{8, smallSize, smallSize + 1, 600, 900}
	source := noise(1, peers*each*1000)
	region, err := server.Alloc(len(source), rma.Write)
	labtest.Must(t, err)
	want := make([]byte, len(source))
	var ops []fabric.Op
	for range peers {
		peer := connect(t, client, server)
		for range each {
			at := len(ops) * 1000
			piece := source[at:][:sizes[len(ops)%len(sizes)]]
			copy(want[at:], piece)
			ops = append(ops, fabric.Op{Kind: fabric.OpWrite, Peer: peer, Key: region.Key(), Offset: int64(at), Buf: piece})
		}
	}
	queue := client.NewQueue()
	queue.Post(ops...)
	awaitAll(t, queue, len(ops))
	if !bytes.Equal(region.Bytes(), want) {
		t.Error("the region differs from what was written")
	}
}

// onRegister has hook called before each registration, which its error fails.
func onRegister(t *testing.T, hook func() error) {
	t.Cleanup(func() { register = (*ibv.Domain).Register })
	register = func(d *ibv.Domain, mem []byte, access ibv.Access) (*ibv.Memory, error) {
		if err := hook(); err != nil {
			return nil, err
		}
		return d.Register(mem, access)
	}
}

// bnxt_re before rdma-core 61 sets no errno, which package ibv reports as EIO.
func TestDeviceThatRefusesInlineBytesWithoutAReason(t *testing.T) {
	t.Cleanup(func() { newQP = ibv.ID.NewQP })
	newQP = func(id ibv.ID, d *ibv.Domain, cq *ibv.CQ, srq *ibv.SRQ, depth, inline int) (*ibv.QP, error) {
		if inline > 96 {
			return nil, unix.EIO
		}
		return id.NewQP(d, cq, srq, depth, inline)
	}
	server, client := openEndpoint(t, fabric.Config{Listen: ":0"}), openEndpoint(t, fabric.Config{})
	want, got := noise(1, 200), make([]byte, 200)
	labtest.Must(t, connect(t, client, server).Send(t.Context(), 0, want))
	if _, err := server.Recv(t.Context(), fabric.Match{}, got); err != nil || !bytes.Equal(got, want) {
		t.Errorf("the message differs, or: %v", err)
	}
}

// irdma reports a depth for shared receive queues on the generations that have none.
func TestDeviceThatOnlyClaimsASharedReceiveQueue(t *testing.T) {
	needDevice(t)
	t.Cleanup(func() { newSRQ = (*ibv.Domain).NewSRQ })
	newSRQ = func(*ibv.Domain, int) (*ibv.SRQ, error) { return nil, unix.EOPNOTSUPP }
	ep, err := fabric.Open(fabric.Config{Backend: name})
	if err == nil {
		defer ep.Close()
	}
	wantFault(t, err, fabric.ErrUnsupported, "ofi:verbs")
}

func TestBadOptions(t *testing.T) {
	for option, words := range map[[2]string]string{{"tos", "256"}: "0 to 255", {"tos", "-1"}: "0 to 255", {"dscp", "26"}: "auth-only, tos"} {
		_, err := fabric.Open(fabric.Config{Backend: name, Options: map[string]string{option[0]: option[1]}})
		wantFault(t, err, fabric.ErrInvalid, words)
	}
}

func TestSlowRegistrationHoldsUpOnlyItsOperation(t *testing.T) {
	for name, ops := range map[string][]fabric.Op{
		"a message":      {{Kind: fabric.OpSend, Buf: make([]byte, 2*largeSize)}},
		"a local buffer": {{Kind: fabric.OpWrite, Buf: make([]byte, 2*largeSize)}},
		"the pool":       slices.Repeat([]fabric.Op{{Kind: fabric.OpWrite, Buf: make([]byte, 2*smallSize)}}, bouncesInFlight),
	} {
		t.Run(name, func(t *testing.T) {
			var armed atomic.Bool
			begun, proceed := make(chan struct{}), make(chan struct{})
			onRegister(t, func() error {
				if armed.Swap(false) {
					close(begun)
					select {
					case <-proceed:
					case <-time.After(10 * time.Second):
						t.Error("the endpoint waited for the registration")
					}
				}
				return nil
			})
			server, client := openEndpoint(t, fabric.Config{Listen: ":0"}), openEndpoint(t, fabric.Config{})
			region, err := server.Alloc(2*largeSize, rma.Write)
			labtest.Must(t, err)
			peer, other, queue := connect(t, client, server), connect(t, client, server), client.NewQueue()
			labtest.Must(t, peer.Write(t.Context(), region.Key(), 0, []byte{1}))
			server.NewQueue().Post(fabric.Op{Kind: fabric.OpRecv, Buf: make([]byte, 2*largeSize)})
			for i := range ops {
				ops[i].Peer, ops[i].Key = peer, region.Key()
			}
			armed.Store(true)
			queue.Post(ops...)
			<-begun
			labtest.Must(t, other.Write(t.Context(), region.Key(), 0, []byte{1}))
			close(proceed)
			awaitAll(t, queue, len(ops))
		})
	}
}

func TestMessagePassesWhereMemoryCannotBeLocked(t *testing.T) {
	for _, allowed := range []int32{0, 1} { // the sender's registration fails, or the receiver's
		t.Run(fmt.Sprint(allowed), func(t *testing.T) {
			var left atomic.Int32
			left.Store(math.MaxInt32)
			onRegister(t, func() error {
				if left.Add(-1) < 0 {
					return unix.ENOMEM
				}
				return nil
			})
			server, client := openEndpoint(t, fabric.Config{Listen: ":0"}), openEndpoint(t, fabric.Config{})
			peer, queue := connect(t, client, server), client.NewQueue()
			left.Store(allowed)
			want, got := noise(1, 20*largeSize), make([]byte, 20*largeSize)
			queue.Post(fabric.Op{Kind: fabric.OpSend, Peer: peer, Buf: want})
			m, err := server.Recv(t.Context(), fabric.Match{}, got)
			labtest.Must(t, err)
			if awaitAll(t, queue, 1); !bytes.Equal(got, want) || !strings.Contains(m.From.Path().Why, "cannot lock") {
				t.Errorf("the message differs, or the path is %+v", m.From.Path())
			}
		})
	}
}

func TestMessageFromFaultingMemoryFailsAlone(t *testing.T) {
	server, client := openEndpoint(t, fabric.Config{Listen: ":0"}), openEndpoint(t, fabric.Config{})
	peer, queue := connect(t, client, server), client.NewQueue()
	empty, err := os.Create(filepath.Join(t.TempDir(), "empty"))
	labtest.Must(t, err)
	defer empty.Close()
	mapped, err := unix.Mmap(int(empty.Fd()), 0, 4*largeSize, unix.PROT_READ, unix.MAP_SHARED)
	labtest.Must(t, err)
	defer func() { labtest.Must(t, unix.Munmap(mapped)) }()
	server.NewQueue().Post(fabric.Op{Kind: fabric.OpRecv, Buf: make([]byte, len(mapped))})
	for _, n := range []int{8, 4 * smallSize, len(mapped)} {
		var done [1]fabric.Completion
		queue.Post(fabric.Op{Kind: fabric.OpSend, Peer: peer, Sync: true, Buf: mapped[:n]})
		_, err = queue.Wait(t.Context(), done[:])
		labtest.Must(t, err)
		wantFault(t, done[0].Err, fabric.ErrInvalid, "faulted")
	}
	queue.Post(fabric.Op{Kind: fabric.OpSend, Peer: peer, Sync: true})
	awaitAll(t, queue, 1)
}

func TestSecondDeviceOpensWithItsFirstLink(t *testing.T) {
	needDevice(t)
	shell := func(script string) {
		if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
	}
	shell("ip link add second up type dummy; ip address add 10.77.9.1/24 dev second; rdma link add rxe1 type rxe netdev second")
	// Deleting the device would wait for this process, in which librdmacm keeps it open.
	t.Cleanup(func() { shell("ip link set second down") })
	server, client := openEndpoint(t, fabric.Config{Listen: ":0"}), openEndpoint(t, fabric.Config{})
	region, err := server.Alloc(8, rma.Write)
	labtest.Must(t, err)
	second := netip.AddrPortFrom(netip.MustParseAddr("10.77.9.1"), netip.MustParseAddrPort(server.Addr()).Port())
	peer, err := client.Connect(t.Context(), second.String(), nil)
	labtest.Must(t, err)
	labtest.Must(t, peer.Write(t.Context(), region.Key(), 0, []byte{1}))
	if device := peer.Path().Device; device != "rxe1" || region.Bytes()[0] != 1 {
		t.Errorf("the device is %s, and the region %v", device, region.Bytes())
	}
}

// A cache of registrations would move the old pages of an address.
func TestTransfersFollowRemappedMemory(t *testing.T) {
	server, client := openEndpoint(t, fabric.Config{Listen: ":0"}), openEndpoint(t, fabric.Config{})
	peer := connect(t, client, server)
	const size = 4 * largeSize
	region, err := server.Alloc(size, rma.Read|rma.Write)
	labtest.Must(t, err)
	mapped, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	labtest.Must(t, err)
	defer func() { labtest.Must(t, unix.Munmap(mapped)) }()

	for round := range byte(3) {
		want := noise(round, size)
		labtest.Must(t, unix.Madvise(mapped, unix.MADV_DONTNEED))
		copy(mapped, want)
		labtest.Must(t, peer.Write(t.Context(), region.Key(), 0, mapped))
		debug.FreeOSMemory()
		got := make([]byte, size)
		labtest.Must(t, peer.Read(t.Context(), region.Key(), 0, got))
		if !bytes.Equal(region.Bytes(), want) || !bytes.Equal(got, want) {
			t.Fatalf("round %d moved other bytes", round)
		}
	}

	labtest.Must(t, unix.Mprotect(mapped, unix.PROT_READ))
	wantFault(t, peer.Read(t.Context(), region.Key(), 0, mapped), fabric.ErrInvalid, "must be writable")
	labtest.Must(t, peer.Write(t.Context(), region.Key(), 0, mapped))
}

func TestBufferMayLieBesidePointers(t *testing.T) {
	server, client := openEndpoint(t, fabric.Config{Listen: ":0"}), openEndpoint(t, fabric.Config{})
	type mixed struct {
		next *int
		buf  [4 * largeSize]byte
	}
	from, to := &mixed{next: new(int)}, &mixed{next: new(int)}
	copy(from.buf[:], noise(1, len(from.buf)))
	region, err := server.Register(to.buf[:], rma.Write)
	labtest.Must(t, err)
	labtest.Must(t, connect(t, client, server).Write(t.Context(), region.Key(), 0, from.buf[:]))
	if to.buf != from.buf || to.next == from.next {
		t.Error("the region differs from what was written")
	}
}

func TestRegionsServeAsLocalBuffers(t *testing.T) {
	needDevice(t)
	opened, err := open(transport.Config{Budget: 1 << 20, Poller: newPoller(t)}, nil, nil)
	labtest.Must(t, err)
	d := opened.(*device)
	defer d.Close()
	pins := &d.adapters[0].pins
	mem := make([]byte, 8*largeSize)
	r := &region.Region{Bytes: mem[largeSize : 5*largeSize], Access: region.Read}
	r.Device, err = d.Pin(r.Bytes, r.Access)
	labtest.Must(t, err)
	d.Attach(r)
	defer func() {
		d.Detach(r)
		d.Unpin(r.Device)
	}()
	for _, c := range []struct {
		from, to         int
		writable, shared bool
	}{{1, 5, false, true}, {2, 4, false, true}, {2, 4, true, false}, {0, 4, false, false}, {2, 6, false, false}} {
		p := pins.find(spanOf(mem[c.from*largeSize:c.to*largeSize], c.writable))
		if shared := p == pins.regions[0]; shared != c.shared {
			t.Errorf("%+v: shared is %v", c, shared)
		}
		if p != nil {
			p.release()
		}
	}
}
