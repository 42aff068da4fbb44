package xsk

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

var (
	modes = map[string]link.XDPAttachFlags{"generic": link.XDPGenericMode, "native": link.XDPDriverMode}
	small = Config{RxBuffers: 128, TxBuffers: 64}
)

// stream sends batches of random frames, many times round every ring.
func stream(t *testing.T, from, to *Socket, mostFrames, longest int) {
	random := rand.New(rand.NewPCG(1, 2))
	for n := 0; n < 3000; {
		sizes := make([]int, 1+random.IntN(mostFrames))
		for i := range sizes {
			sizes[i] = min(60+random.IntN(longest), longest)
		}
		send(t, from, n, sizes...)
		expect(t, to, n, sizes...)
		n += len(sizes)
	}
	for _, s := range []*Socket{from, to} {
		if stats, err := s.Stats(); err != nil || stats != (Stats{}) {
			t.Errorf("statistics: %+v, %v", stats, err)
		}
	}
}

func TestBatchesArriveWholeAndInOrder(t *testing.T) {
	for name, mode := range modes {
		t.Run(name, func(t *testing.T) {
			a, b := newWire(t, 1500, mode)
			from, to := a.open(t, small), b.open(t, small)
			stream(t, from, to, 48, 1514)
			if from.ZeroCopy() {
				t.Error("veth claims zero-copy")
			}
		})
	}
}

func TestFramesSpanBuffers(t *testing.T) {
	for name, mode := range modes {
		t.Run(name, func(t *testing.T) {
			a, b := newWire(t, 9000, mode)
			cfg := Config{RxBuffers: 512, TxBuffers: 64, MultiBuffer: true}
			if s, err := a.tryOpen(cfg); err == nil {
				must(t, s.Close())
			} else if errors.Is(err, unix.EINVAL) {
				t.Skip("multi-buffer AF_XDP takes Linux 6.6")
			}
			from, to := a.open(t, cfg), b.open(t, cfg)
			stream(t, from, to, 40, 9014)
			// More than one Receive can join, and the edges of a buffer.
			sizes := append(slices.Repeat([]int{9014}, 45), 1792, 1793, 2048, 2049, 4096, 4097)
			send(t, from, 0, sizes...)
			expect(t, to, 0, sizes...)
		})
	}
}

// In copy mode nothing leaves without a wake-up, and one wake-up has a budget.
func TestOneFlushSendsAWholeRing(t *testing.T) {
	a, b := newWire(t, 1500, link.XDPGenericMode)
	from, to := a.open(t, Config{TxBuffers: 512}), b.open(t, Config{})
	n := 0
	for ; from.Buffer(64) != nil; n++ {
		from.Commit(len(fill(from.Buffer(64), n)))
	}
	if n != 512 || from.Unsent() != n || to.Pending() {
		t.Fatalf("%d buffers, %d unsent, pending %v", n, from.Unsent(), to.Pending())
	}
	must(t, from.Flush())
	if from.Unsent() != 0 {
		t.Fatalf("%d are unsent", from.Unsent())
	}
	expect(t, to, 0, slices.Repeat([]int{64}, n)...)
	for _, size := range []int{-1, 0, from.MaxFrame() + 1} {
		if from.Buffer(size) != nil {
			t.Errorf("a buffer of %d bytes", size)
		}
	}
}

func TestPollFollowsPending(t *testing.T) {
	a, b := newWire(t, 1500, link.XDPGenericMode)
	from, to := a.open(t, small), b.open(t, small)
	readable := func() bool {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(to.FD()), Events: unix.POLLIN}}, 0)
		return n > 0
	}
	for n := range 3 {
		if to.Pending() || readable() {
			t.Fatal("ready with nothing to receive")
		}
		send(t, from, n, 64)
		eventually(t, "ready", func() bool { return readable() && to.Pending() })
		expect(t, to, n, 64)
	}
}

func TestOverflowIsCountedAndSparesLentFrames(t *testing.T) {
	a, b := newWire(t, 1500, link.XDPGenericMode)
	from, to := a.open(t, small), b.open(t, small)
	send(t, from, 0, 100)
	lent := make([][]byte, 1)
	eventually(t, "a frame arrives", func() bool { return to.Receive(lent) == 1 })
	to.Pending()

	const flood = 200
	fit := small.RxBuffers - 1
	send(t, from, 1, slices.Repeat([]int{100}, flood)...)
	eventually(t, "the rest are counted", func() bool {
		stats, err := to.Stats()
		return err == nil && stats.RxDropped+stats.RxRingFull == uint64(flood-fit)
	})
	if !bytes.Equal(lent[0], fill(make([]byte, 100), 0)) {
		t.Error("the lent frame was overwritten")
	}
	expect(t, to, 1, slices.Repeat([]int{100}, fit)...)
	send(t, from, 0, 100)
	expect(t, to, 0, 100)
}

func TestSpareBuffersOutlastAReaderThatStops(t *testing.T) {
	a, b := newWire(t, 1500, link.XDPGenericMode)
	cfg := small
	cfg.SpareBuffers = 100
	from, to := a.open(t, small), b.open(t, cfg)
	// Enough rounds to use every buffer, and to wrap the fill ring.
	for round := range uint64(10) {
		const over = 3
		send(t, from, 0, slices.Repeat([]int{100}, cfg.RxBuffers+over)...)
		var stats Stats
		eventually(t, "the overflow is counted", func() bool {
			var err error
			stats, err = to.Stats()
			return err == nil && stats.RxDropped+stats.RxRingFull == (round+1)*over
		})
		if stats.FillRingEmpty != 0 {
			t.Fatalf("the kernel ran out of buffers: %+v", stats)
		}
		expect(t, to, 0, slices.Repeat([]int{100}, cfg.RxBuffers)...)
		to.Receive(nil)
	}
}

// The test stands in for a driver that asks for a wake-up whenever it is idle.
func TestDriverIsWokenOnceForEachRefill(t *testing.T) {
	a, b := newWire(t, 1500, link.XDPGenericMode)
	from, to := a.open(t, small), b.open(t, small)
	for range 3 {
		to.fill.flags.Store(0)
		send(t, from, 0, 100)
		expect(t, to, 0, 100)
		to.Receive(nil) // gives the buffer back
		if to.takeWakeup() {
			t.Fatal("a driver that did not ask would be woken")
		}
		// It may ask only just after the refill, having seen the ring empty just before.
		to.fill.flags.Store(unix.XDP_RING_NEED_WAKEUP)
		if first, second := to.takeWakeup(), to.takeWakeup(); !first || second {
			t.Fatalf("two polls would wake it: %v, %v; want only the first", first, second)
		}
	}
}

func TestSendFailuresAreToldAndLeakNoBuffer(t *testing.T) {
	a, b := newWire(t, 1500, link.XDPGenericMode)
	from := a.open(t, small)
	must(t, b.SetUp(lab.Interface, false))
	send(t, from, 0, slices.Repeat([]int{64}, 200)...)
	if stats, _ := from.Stats(); stats.TxDropped != 200 {
		t.Errorf("with no carrier: %+v", stats)
	}

	must(t, a.SetUp(lab.Interface, false))
	from.Commit(len(fill(from.Buffer(64), 0)))
	if err := from.Flush(); !errors.Is(err, unix.ENETDOWN) {
		t.Errorf("on a device that is down: %v", err)
	}
	device, err := a.Netlink.LinkByIndex(a.ifindex)
	must(t, err)
	must(t, a.Netlink.LinkDel(device))
	if err := from.Flush(); !errors.Is(err, unix.ENXIO) {
		t.Errorf("on a device that is gone: %v", err)
	}
}

func TestHandleWorksThroughPassedDescriptors(t *testing.T) {
	a, b := newWire(t, 1500, link.XDPGenericMode)
	cfg := small
	cfg.Ifindex = b.ifindex
	var made *Handle
	must(t, b.Do(func() (err error) { made, err = Create(cfg); return err }))
	defer made.Close()

	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	defer unix.Close(pair[0])
	defer unix.Close(pair[1])
	must(t, unix.Sendmsg(pair[0], []byte{0}, unix.UnixRights(made.Socket, made.Memory), nil, 0))
	control := make([]byte, unix.CmsgSpace(8))
	_, _, _, _, err = unix.Recvmsg(pair[1], make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
	must(t, err)
	messages, err := unix.ParseSocketControlMessage(control)
	must(t, err)
	fds, err := unix.ParseUnixRights(&messages[0])
	must(t, err)

	got := &Handle{Config: Config{Ifindex: b.ifindex}, Socket: fds[0], Memory: fds[1]}
	if _, err := got.Map(); err == nil || !strings.Contains(err.Error(), "creator's Config") {
		t.Errorf("with another Config: %v", err)
	}
	if err := unix.Ftruncate(got.Memory, 0); !errors.Is(err, unix.EPERM) {
		t.Errorf("shrinking the memory: %v", err)
	}
	got.Config = made.Config
	s, err := got.Map()
	must(t, err)
	defer s.Close()
	must(t, made.Bind())
	must(t, b.table.Put(uint32(0), uint32(made.Socket)))
	must(t, errors.Join(got.Close(), made.Close()))

	other := a.open(t, small)
	stream(t, other, s, 48, 200)
	stream(t, s, other, 48, 200)
}

func TestCloseLeavesNothingAndFreesTheQueue(t *testing.T) {
	a, b := newWire(t, 1500, link.XDPGenericMode)
	from := a.open(t, small)
	held := func() (n int) {
		maps, err := os.ReadFile("/proc/self/maps")
		must(t, err)
		files, err := os.ReadDir("/proc/self/fd")
		must(t, err)
		return len(files) + bytes.Count(maps, []byte("socket:")) + bytes.Count(maps, []byte("xsk-umem"))
	}
	before := held()
	for n := range 5 {
		s := b.open(t, small)
		if _, err := b.tryOpen(small); !errors.Is(err, unix.EBUSY) {
			t.Fatalf("a second socket on the queue: %v", err)
		}
		send(t, from, n, 64)
		expect(t, s, n, 64)
		must(t, s.Close())
		must(t, s.Close())
	}
	if after := held(); after != before {
		t.Errorf("%d descriptors and mappings became %d", before, after)
	}
}

func TestBadConfigIsNamed(t *testing.T) {
	for want, cfg := range map[string]Config{
		"count from 1": {},
		"2048 or 4096": {Ifindex: 1, BufferSize: 1000},
		"100 buffers":  {Ifindex: 1, RxBuffers: 100},
		"SpareBuffers": {Ifindex: 1, SpareBuffers: -1},
		"-64 buffers":  {Ifindex: 1, TxBuffers: -64},
	} {
		if _, err := Open(cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: %v, want %q", cfg, err, want)
		}
	}
}

func TestMissingQueueIsAnError(t *testing.T) {
	host := labtest.Pair(t, lab.LinkOptions{}).Hosts[0]
	err := host.Do(func() error { _, err := Open(Config{Ifindex: 1, Queue: 7}); return err })
	if !errors.Is(err, unix.EINVAL) || !strings.Contains(err.Error(), "queue 7") {
		t.Error(err)
	}
}

// roundTrip bounces one frame between two sockets.
func roundTrip(ends [2]*Socket, frame []byte, into [][]byte) {
	for i, s := range ends {
		s.Commit(copy(s.Buffer(len(frame)), frame))
		_ = s.Flush() // a failure shows as a hang
		for ends[1-i].Receive(into) == 0 {
			continue
		}
	}
}

func TestHotPathDoesNotAllocate(t *testing.T) {
	a, b := newWire(t, 1500, link.XDPGenericMode)
	ends, frame, into := [2]*Socket{a.open(t, small), b.open(t, small)}, fill(make([]byte, 64), 0), make([][]byte, 8)
	if n := testing.AllocsPerRun(200, func() { roundTrip(ends, frame, into) }); n != 0 {
		t.Errorf("%v allocations a round trip", n)
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	x, y := newWire(b, 1500, link.XDPGenericMode)
	ends, frame, into := [2]*Socket{x.open(b, Config{}), y.open(b, Config{})}, fill(make([]byte, 64), 0), make([][]byte, 8)
	for b.Loop() {
		roundTrip(ends, frame, into)
	}
}
