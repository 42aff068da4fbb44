package xdprma

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/internal/region"
	"github.com/xfab-io/xfab/xsk"
)

const (
	xdpTX                  = 3
	owner                  = 7
	longAgo, now, never    = 1, 2, math.MaxInt64
	hopLimit, trafficClass = 33, 0xB8
)

var (
	must = labtest.Must

	hostMAC, peerMAC = net.HardwareAddr{2, 0, 0, 0, 0, 1}, net.HardwareAddr{2, 0, 0, 0, 0, 99}
	nextHop          = net.HardwareAddr{2, 0, 0, 0, 0, 98}
	host4, host6     = netip.MustParseAddrPort("192.0.2.1:7640"), netip.MustParseAddrPort("[2001:db8::1]:7640")
	peer4, peer6     = netip.MustParseAddrPort("192.0.2.99:50000"), netip.MustParseAddrPort("[2001:db8::99]:50001")
	everywhere       = bpf.Binding{Addr: netip.MustParseAddrPort("[::]:7640"), DualStack: true}
)

func hostFor(peer netip.AddrPort) netip.AddrPort {
	if peer.Addr().Is4() {
		return host4
	}
	return host6
}

func internetChecksum(b []byte) uint16 {
	sum := 0
	for i, v := range b {
		sum += int(v) << (8 - 8*(i%2))
	}
	return uint16(0xFFFF - sum%0xFFFF)
}

func frame(fromMAC, toMAC net.HardwareAddr, from, to netip.AddrPort, hops, class byte, packet []byte) []byte {
	be := binary.BigEndian
	length := be.AppendUint16(nil, uint16(8+len(packet)))
	addresses := slices.Concat(from.Addr().AsSlice(), to.Addr().AsSlice())
	udp := slices.Concat(be.AppendUint16(be.AppendUint16(nil, from.Port()), to.Port()), length, []byte{0, 0}, packet)
	if from.Addr().Is4() {
		ip := slices.Concat(be.AppendUint16([]byte{0x45, class}, uint16(20+len(udp))), []byte{0, 0, 0x40, 0, hops, 17, 0, 0}, addresses)
		be.PutUint16(ip[10:], internetChecksum(ip))
		return slices.Concat(toMAC, fromMAC, []byte{8, 0}, ip, udp)
	}
	be.PutUint16(udp[6:], internetChecksum(slices.Concat(addresses, length, []byte{0, 17}, udp)))
	return slices.Concat(toMAC, fromMAC, []byte{0x86, 0xDD, 0x60 | class>>4, class << 4, 0, 0}, length, []byte{17, hops}, addresses, udp)
}

// rig is the program, steering queue 0 for the owner of a heap.
type rig struct {
	*bpf.Program
	*Heap
	t        *testing.T
	socket   int
	sessions *bpf.SessionTable
}

func newRig(t *testing.T) *rig {
	host := labtest.Pair(t, lab.LinkOptions{}).Hosts[0]
	p, err := bpf.Load()
	must(t, err)
	t.Cleanup(func() { _ = p.Close() })
	link, err := host.Netlink.LinkByName(lab.Interface)
	must(t, err)
	var s *xsk.Socket
	must(t, host.Do(func() (err error) {
		s, err = xsk.Open(xsk.Config{Ifindex: link.Attrs().Index, RxBuffers: 64, TxBuffers: 64})
		return err
	}))
	t.Cleanup(func() { _ = s.Close() })
	must(t, p.Steer(0, s.FD(), everywhere, 1514, owner))
	r := &rig{Program: p, t: t, socket: s.FD()}
	share := func(index, size int) []byte {
		fd, err := bpf.NewChunk(size)
		must(t, err)
		defer unix.Close(fd)
		must(t, p.Share(owner, index, fd))
		chunk, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		t.Cleanup(func() { _ = unix.Munmap(chunk) })
		must(t, err)
		return chunk
	}
	r.sessions = bpf.SessionTableAt(share(bpf.SessionChunk, bpf.SessionTableSize))
	r.Heap = NewHeap(func(size int) ([]byte, error) { return share(len(r.chunks), size), nil })
	return r
}

// flowFrom is how the tests' requests come. Test runs arrive on the loopback interface.
func flowFrom(peer netip.AddrPort) bpf.Flow {
	start := frame(hostMAC, nextHop, hostFor(peer), peer, hopLimit, trafficClass, nil)[14:]
	return bpf.Flow{
		Remote: peer, Local: hostFor(peer).Addr(), Ifindex: 1, MAC: [6]byte(hostMAC),
		Answers: true, NextHop: [6]byte(nextHop), HopLimit: hopLimit, IPStart: [4]byte(start),
	}
}

// ask returns the program's reply, having checked its headers, or nil.
func (r *rig) ask(from netip.AddrPort, packet []byte) []byte {
	request := frame(peerMAC, hostMAC, from, hostFor(from), 3, 0, packet)
	verdict, after, err := r.Try(request)
	want, reply := request, []byte(nil)
	if verdict == xdpTX {
		reply = after[len(after)-len(packet):]
		want = frame(hostMAC, nextHop, hostFor(from), from, hopLimit, trafficClass, reply)
	}
	if err != nil || !bytes.Equal(after, want) {
		r.t.Errorf("verdict %d, error %v; the frame is\n%x, want\n%x", verdict, err, after, want)
	}
	return reply
}

func openRegion(t *testing.T, a *Heap, table *region.Table, size int, rights region.Access) *region.Region {
	mem, _, err := a.Alloc(size)
	must(t, err)
	r := &region.Region{Bytes: mem, Access: rights}
	if table.Add(r); !a.Open(r) {
		t.Fatal("the region is not shared")
	}
	return r
}

type guest struct {
	id    wire.SessionID
	addr  netip.AddrPort
	until int64
	op    uint64
}

// furnish fills a heap, the same way each time.
func furnish(t *testing.T, a *Heap, sessions *bpf.SessionTable) (regions []*region.Region, guests []guest) {
	const all = region.Read | region.Atomic
	table, noise := region.NewTable([32]byte{1}), rand.NewChaCha8([32]byte{2})
	for i, size := range []int{1, 13, 8, 300, 300, 300, 9000, 9000, chunkUnit} {
		r := openRegion(t, a, table, size, cmp.Or(map[int]region.Access{3: region.Read, 4: region.Atomic, 5: region.Write}[i], all))
		_, _ = noise.Read(r.Bytes)
		regions = append(regions, r)
	}
	a.Revoke(regions[6])
	// These share a bucket. Of the last four, none is answered.
	for i := range 9 {
		g := guest{wire.SessionID(i+1)<<40 | 2047, []netip.AddrPort{peer4, peer6}[i%2], never, 1}
		s, flow := sessions.Add(uint64(g.id), new(bpf.Session)), flowFrom(g.addr)
		if flow.Answers = i != 5; i == 6 {
			g.until = longAgo
		}
		s.Lease(flow, g.until)
		guests = append(guests, g)
	}
	sessions.Find(uint64(guests[7].id)).Revoke()
	sessions.Find(uint64(guests[8].id)).Remove()
	return regions, guests
}

// generate draws a request that is right, or wrong in some way.
func generate(random *rand.Rand, regions []*region.Region, g *guest) (netip.AddrPort, []byte) {
	target, from, id := regions[random.IntN(len(regions))], g.addr, g.id
	size := len(target.Bytes)
	g.op += uint64(random.IntN(3))
	r := wire.Request{Kind: wire.Read + wire.Verb(random.IntN(3)), Op: g.op - uint64(random.IntN(8)/7), Ref: target.Ref, Length: 8, Operand: random.Uint64()}
	if r.Kind == wire.Read {
		r.Length = random.IntN(min(size, wire.MaxDirectRead) + 2)
	}
	r.Offset = uint64([]int{0, random.IntN(size), size - r.Length, size - r.Length + 1, 4096 - random.IntN(300), -random.IntN(300)}[random.IntN(6)])
	if r.Kind != wire.Read && random.IntN(8) > 0 {
		r.Offset &^= 7
	}
	if r.Offset < uint64(max(size-7, 0)) && random.IntN(2) == 0 {
		r.Expect = binary.LittleEndian.Uint64(target.Bytes[r.Offset:])
	}
	mistake := random.IntN(30)
	switch mistake {
	case 0:
		r.Ref.Token[random.IntN(16)] ^= 1 << random.IntN(8)
	case 1:
		r.Ref.ID ^= 1 << random.IntN(32)
	case 2:
		id ^= 1 << random.IntN(64)
	case 3:
		from = netip.AddrPortFrom(from.Addr().Next(), from.Port())
	case 4:
		from = netip.AddrPortFrom(from.Addr(), from.Port()+1)
	case 5:
		r.Kind = wire.Verb(random.IntN(12))
	case 6:
		r.Length = random.IntN(400)
	}
	packet := r.Append(nil, id, 0)
	switch mistake {
	case 7:
		packet[random.IntN(len(packet))] ^= 1 << random.IntN(8)
	case 8:
		packet = packet[:random.IntN(len(packet))]
	case 9:
		packet = append(packet, make([]byte, 1+random.IntN(16))...)
	case 10: // under a right checksum
		packet[random.IntN(4)] ^= 1 << random.IntN(8)
		wire.AppendChecksum(packet[:wire.DirectSize(0)-wire.ChecksumSize])
	}
	return from, packet
}

func TestTheProgramAnswersAsGoDoes(t *testing.T) {
	r, reference := newRig(t), plainHeap()
	furnish(t, r.Heap, r.sessions)
	sessions := new(bpf.SessionTable)
	regions, guests := furnish(t, reference, sessions)
	random, answered := rand.New(rand.NewPCG(1, 2)), uint64(0)
	count := uint64(10_000)
	if testing.Short() {
		count = 1000
	}
	for range count {
		from, packet := generate(random, regions, &guests[random.IntN(len(guests))])
		got, want := r.ask(from, packet), []byte(nil)
		h, _ := wire.ParseHeader(packet)
		if s := sessions.Find(uint64(h.Session)); s.Answers(from, now) {
			want = Answer(reference.chunks, s, packet)
		}
		if !bytes.Equal(got, want) || t.Failed() {
			t.Fatalf("to %x from %v the program says\n%x, and Go\n%x", packet, from, got, want)
		}
		if got != nil {
			answered++
		}
	}
	counters, err := r.Counters()
	if err != nil || counters.Answered != answered || answered < count/20 {
		t.Errorf("%d were answered, and %d counted: %v", answered, counters.Answered, err)
	}
	if !slices.EqualFunc(r.chunks, reference.chunks, bytes.Equal) {
		t.Error("the program and Go have left different memory")
	}
}

// counter is a rig with one session and one word.
func counter(t *testing.T) (r *rig, entry *bpf.Session, word *region.Region, add func(op uint64) wire.Request) {
	r = newRig(t)
	word = openRegion(t, r.Heap, region.NewTable([32]byte{}), 8, region.Atomic)
	entry = r.sessions.Add(1, new(bpf.Session))
	entry.Lease(flowFrom(peer4), never)
	return r, entry, word, func(op uint64) wire.Request {
		return wire.Request{Kind: wire.FetchAdd, Op: op, Ref: word.Ref, Length: 8, Operand: 1}
	}
}

func TestAPacketReachesOnlyTheMemoryOfItsPortsOwner(t *testing.T) {
	r, _, _, add := counter(t)
	request := add(1)
	for _, steered := range []uint32{owner + 1, owner} {
		must(t, r.Steer(0, r.socket, everywhere, 1514, steered))
		if answered := r.ask(peer4, request.Append(nil, 1, 0)) != nil; answered != (steered == owner) {
			t.Errorf("for the owner %d, answered is %v", steered, answered)
		}
	}
	if must(t, r.Unshare(owner)); r.ask(peer4, request.Append(nil, 1, 0)) != nil {
		t.Error("memory that was taken back is served")
	}
}

// The program and the process get the same atomics at once, while the owner adds too.
func TestTheProgramRacesTheProcess(t *testing.T) {
	r, entry, word, add := counter(t)
	var op atomic.Uint64
	var stop atomic.Bool
	var program sync.WaitGroup
	op.Store(1)
	program.Go(func() {
		for !stop.Load() {
			request := add(op.Load())
			r.ask(peer4, request.Append(nil, 1, 0))
		}
	})
	defer program.Wait()
	defer stop.Store(true)
	applied := uint64(0)
	for deadline := time.Now().Add(30 * time.Second); ; op.Add(1) {
		for range 20 {
			region.FetchAdd(word.Bytes, 1<<32)
		}
		request := add(op.Load())
		applied++
		if found, ok := Once(entry, &request, word.Bytes); !ok || uint32(found) != uint32(applied-1) {
			t.Fatalf("atomic %d found %#x", applied, found)
		}
		if applied%1024 == 0 {
			if counters, _ := r.Counters(); counters.Answered > 500 {
				break
			} else if time.Now().After(deadline) {
				t.Fatalf("the program answered only %d", counters.Answered)
			}
		}
	}
	r.Revoke(word)
	op.Add(1)
	time.Sleep(10 * time.Millisecond)
	if got, want := region.FetchAdd(word.Bytes, 0), applied+applied*20<<32; got != want {
		t.Errorf("the word is %#x, want %#x", got, want)
	}
}
