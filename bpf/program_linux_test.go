package bpf

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/xsk"
)

const (
	xdpPass, xdpRedirect = 2, 4
	port                 = 7640
	maxFrame             = 1514
	// Offsets in an IPv4 frame and in an IPv6 frame.
	ipAt, udp4At, udp6At = 14, 34, 54
)

var (
	must = labtest.Must

	mac              = net.HardwareAddr{2, 0, 0, 0, 0, 1}
	host4, second4   = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	host6, second6   = netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("2001:db8::2")
	remote4, remote6 = netip.MustParseAddr("192.0.2.99"), netip.MustParseAddr("2001:db8::99")
	everywhere       = Binding{netip.AddrPortFrom(netip.IPv6Unspecified(), port), true}
)

// frame builds an xfab packet of size bytes in UDP, IP and Ethernet.
func frame(to netip.Addr, size int) []byte {
	be := binary.BigEndian
	f := append(bytes.Clone(mac), 2, 0, 0, 0, 0, 99)
	if to.Is4() {
		f = be.AppendUint16(append(f, 0x08, 0x00, 0x45, 0), uint16(28+size))
		f = append(append(f, 0, 0, 0x40, 0, 64, 17, 0, 0), remote4.AsSlice()...)
	} else {
		f = be.AppendUint16(append(f, 0x86, 0xDD, 0x60, 0, 0, 0), uint16(8+size))
		f = append(append(f, 17, 64), remote6.AsSlice()...)
	}
	f = append(f, to.AsSlice()...)
	for _, field := range []int{50000, port, 8 + size, 0} {
		f = be.AppendUint16(f, uint16(field))
	}
	packet := make([]byte, size)
	copy(packet, binary.LittleEndian.AppendUint64([]byte{0xFA, 2, 1, 0}, sessionOf(to)))
	return append(f, packet...)
}

// sessionOf gives each destination a session. All are in one bucket.
func sessionOf(to netip.Addr) uint64 { return uint64(to.As16()[15])<<48 | uint64(to.BitLen())<<40 | 1 }

// flowTo is how the tests' frames come. Test runs arrive on the loopback interface.
func flowTo(to netip.Addr) Flow {
	f := Flow{Remote: netip.AddrPortFrom(remote6, 50000), Local: to, Ifindex: 1, MAC: [6]byte(mac)}
	if to.Is4() {
		f.Remote = netip.AddrPortFrom(remote4, 50000)
	}
	return f
}

func patch(f []byte, at int, b ...byte) []byte {
	copy(f[at:], b)
	return f
}

// rig is the program with a socket. Test runs arrive on queue 0.
type rig struct {
	*Program
	socket int
	table  *SessionTable
}

func newRig(t *testing.T) rig {
	host := labtest.Pair(t, lab.LinkOptions{}).Hosts[0]
	p, err := Load()
	must(t, err)
	t.Cleanup(func() { _ = p.Close() })
	fd, err := NewChunk(SessionTableSize)
	must(t, err)
	defer unix.Close(fd)
	chunk, err := unix.Mmap(fd, 0, SessionTableSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, err)
	t.Cleanup(func() { _ = unix.Munmap(chunk) })
	must(t, p.Share(1, SessionChunk, fd))
	table := SessionTableAt(chunk)
	for _, to := range []netip.Addr{host4, second4, host6, second6} {
		table.Add(sessionOf(to), new(Session)).Lease(flowTo(to), math.MaxInt64)
	}
	link, err := host.Netlink.LinkByName(lab.Interface)
	must(t, err)
	var s *xsk.Socket
	must(t, host.Do(func() (err error) {
		s, err = xsk.Open(xsk.Config{Ifindex: link.Attrs().Index, RxBuffers: 64, TxBuffers: 64})
		return err
	}))
	t.Cleanup(func() { _ = s.Close() })
	must(t, p.Steer(0, s.FD(), everywhere, maxFrame, 1))
	return rig{p, s.FD(), table}
}

// run returns the name of the one counter that the frame moved, having checked
// the verdict against it and that the frame is untouched.
func (r rig) run(t *testing.T, f []byte) string {
	t.Helper()
	before, _ := r.Counters()
	verdict, out, err := r.Try(f)
	if err != nil || !bytes.Equal(out, f) {
		t.Fatalf("error %v; the frame %x became %x", err, f, out)
	}
	after, _ := r.Counters()
	outcome, total := "", uint64(0)
	for name, n := range map[string]uint64{
		"redirected": after.Redirected - before.Redirected, "foreign": after.Foreign - before.Foreign,
		"for the socket": after.KernelLane - before.KernelLane, "other host": after.OtherHost - before.OtherHost,
		"unclaimed": after.Unclaimed - before.Unclaimed, "too long": after.TooLong - before.TooLong,
		"unleased": after.Unleased - before.Unleased,
	} {
		if total += n; n > 0 {
			outcome = name
		}
	}
	want := uint32(xdpPass)
	if outcome == "redirected" {
		want = xdpRedirect
	}
	if total != 1 || verdict != want {
		t.Fatalf("verdict %d, counted %d times, as %q", verdict, total, outcome)
	}
	return outcome
}

func TestOnlyOurPacketsAreRedirected(t *testing.T) {
	r := newRig(t)
	tagged := frame(host4, 20)
	tagged = append(append(bytes.Clone(tagged[:12]), 0x81, 0, 0, 5), tagged[12:]...)
	for _, c := range []struct {
		name, want string
		frame      []byte
	}{
		{"IPv4", "redirected", frame(host4, 20)},
		{"IPv6", "redirected", frame(host6, 20)},
		{"second address", "redirected", frame(second4, 100)},
		{"longest", "redirected", frame(host4, maxFrame-42)},
		{"another flag", "redirected", patch(frame(host4, 20), udp4At+11, 0xFE)},
		{"may fragment", "redirected", patch(frame(host4, 20), ipAt+6, 0)},
		{"one byte longer", "too long", frame(host4, maxFrame-41)},
		{"one byte longer, IPv6", "too long", frame(host6, maxFrame-61)},
		{"for the socket", "for the socket", patch(frame(host4, 20), udp4At+11, 1)},
		{"for the socket, IPv6", "for the socket", patch(frame(host6, 20), udp6At+11, 1)},
		{"another port", "unclaimed", patch(frame(host4, 20), udp4At+3, 0)},
		{"handshake", "for the socket", patch(frame(host4, 20), udp4At+10, 16)},
		{"no session", "unleased", frame(remote4, 20)},
		{"session zero", "unleased", patch(frame(host4, 20), udp4At+12, make([]byte, 8)...)},
		{"from another address", "unleased", patch(frame(host4, 20), ipAt+15, 7)},
		{"from another address, IPv6", "unleased", patch(frame(host6, 20), ipAt+23, 7)},
		{"from another port", "unleased", patch(frame(host4, 20), udp4At+1, 7)},
		{"forwarded", "other host", patch(frame(host4, 20), ipAt+19, 7)},
		{"forwarded, IPv6", "other host", patch(frame(host6, 20), ipAt+39, 7)},
		{"bridged", "other host", patch(frame(host4, 20), 5, 7)},
		{"broadcast", "other host", patch(frame(host4, 20), 0, 255, 255, 255, 255, 255, 255)},
		{"IPv4 address in IPv6", "foreign", frame(netip.AddrFrom16(host4.As16()), 20)},
		{"no magic", "foreign", patch(frame(host4, 20), udp4At+8, 0xFB)},
		{"short", "foreign", frame(host4, 19)},
		{"short but padded", "foreign", append(frame(host4, 4), make([]byte, 30)...)},
		{"first fragment", "foreign", patch(frame(host4, 20), ipAt+6, 0x20, 0)},
		{"last fragment", "foreign", patch(frame(host4, 20), ipAt+6, 0, 1)},
		{"IPv6 fragment", "foreign", patch(frame(host6, 20), ipAt+6, 44)},
		{"IP options", "foreign", patch(frame(host4, 20), ipAt, 0x46)},
		{"wrong IP version", "foreign", patch(frame(host6, 20), ipAt, 0x40)},
		{"TCP", "foreign", patch(frame(host4, 20), ipAt+9, 6)},
		{"ARP", "foreign", patch(frame(host4, 20), 12, 0x08, 0x06)},
		{"VLAN", "foreign", tagged},
	} {
		if got := r.run(t, c.frame); got != c.want {
			t.Errorf("%s: %s, want %s", c.name, got, c.want)
		}
	}
}

func TestEveryTruncationPasses(t *testing.T) {
	r := newRig(t)
	for _, whole := range [][]byte{frame(host4, 20), frame(host6, 20)} {
		for n := ipAt; n < len(whole); n++ {
			if got := r.run(t, whole[:n]); got != "foreign" {
				t.Errorf("%d of %d bytes: %s", n, len(whole), got)
			}
		}
	}
}

func TestClaimCoversWhatItsSocketWould(t *testing.T) {
	r := newRig(t)
	for _, c := range []struct {
		bound string
		dual  bool
		want  []netip.Addr
	}{
		{"::", true, []netip.Addr{host4, second4, host6, second6}},
		{"::", false, []netip.Addr{host6, second6}},
		{"0.0.0.0", false, []netip.Addr{host4, second4}},
		{"192.0.2.1", false, []netip.Addr{host4}},
		{"::ffff:192.0.2.2", true, []netip.Addr{second4}},
		{"2001:db8::2", true, []netip.Addr{second6}},
		{"192.0.2.99", false, nil}, // anyone can bind another host's address, by IP_FREEBIND
	} {
		must(t, r.Unsteer(0))
		must(t, r.Steer(0, r.socket, Binding{netip.AddrPortFrom(netip.MustParseAddr(c.bound), port), c.dual}, maxFrame, 1))
		var got []netip.Addr
		for _, to := range []netip.Addr{host4, second4, remote4, host6, second6, remote6} {
			if r.run(t, frame(to, 20)) == "redirected" {
				got = append(got, to)
			}
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("bound to %s, dual stack %v: gets %v, want %v", c.bound, c.dual, got, c.want)
		}
	}
}

func TestTablesTakeEffect(t *testing.T) {
	r := newRig(t)
	want := func(what string, f []byte, outcome string) {
		t.Helper()
		if got := r.run(t, f); got != outcome {
			t.Errorf("%s: %s, want %s", what, got, outcome)
		}
	}
	must(t, r.Steer(0, r.socket, everywhere, 16<<10, 1))
	want("jumbo frame, in several buffers", frame(host4, 8972), "redirected")

	s, elsewhere := r.table.Find(sessionOf(host4)), flowTo(host4)
	elsewhere.Ifindex++
	s.Lease(elsewhere, math.MaxInt64)
	want("by another interface", frame(host4, 20), "unleased")
	s.Lease(flowTo(host4), 1)
	want("expired", frame(host4, 20), "unleased")
	s.Lease(flowTo(host4), math.MaxInt64)
	want("renewed", frame(host4, 20), "redirected")
	s.Revoke()
	want("revoked", frame(host4, 20), "unleased")
	s.Remove()
	want("an entry before it removed", frame(second4, 20), "redirected")

	must(t, r.Steer(0, r.socket, everywhere, maxFrame, 2))
	want("in another owner's table", frame(second4, 20), "unleased")

	must(t, r.Unsteer(0))
	must(t, r.Steer(1, r.socket, everywhere, maxFrame, 1))
	want("the owner has another queue", frame(second4, 20), "unclaimed")
}

func TestEveryEntryOfABucketIsFound(t *testing.T) {
	r := newRig(t)
	for i := range uint64(BucketSessions + 1) {
		id := i<<40 | 7<<32 | 2
		s := r.table.Add(id, new(Session))
		if full := i == BucketSessions; full != (s == nil) {
			t.Fatalf("session %d got the entry %p", i, s)
		} else if full {
			return
		}
		s.Lease(flowTo(host4), math.MaxInt64)
		if got := r.run(t, patch(frame(host4, 20), udp4At+12, binary.LittleEndian.AppendUint64(nil, id)...)); got != "redirected" {
			t.Errorf("session %d: %s", i, got)
		}
	}
}

func TestHeadersBeyondTheFirstBuffer(t *testing.T) {
	r := newRig(t)
	split := func(f []byte, first uint32) uint32 {
		verdict, err := r.objects.Xfab.Run(&ebpf.RunOptions{Data: f, Context: [6]uint32{1: first}}) // xdp_md's data_end
		if errors.Is(err, unix.EINVAL) {
			t.Skip("this kernel's test runs cannot split a frame")
		}
		must(t, err)
		return verdict
	}
	if split(frame(host4, 200), ipAt) != xdpPass {
		t.Error("a socket for frames of one buffer got one of two")
	}
	must(t, r.Steer(0, r.socket, everywhere, 16<<10, 1))
	for _, first := range []uint32{ipAt, udp4At, udp4At + 27} {
		for to, want := range map[netip.Addr]uint32{host4: xdpRedirect, host6: xdpRedirect, remote4: xdpPass} {
			for _, size := range []int{20, 200} {
				if got := split(frame(to, size), first); got != want {
					t.Errorf("%d bytes to %v, with %d in the first buffer: verdict %d", size, to, first, got)
				}
			}
		}
		if split(frame(host4, 20)[:udp4At+27], first) != xdpPass {
			t.Errorf("a frame that is cut short was taken, with %d in the first buffer", first)
		}
	}
}

// However a frame is damaged, it is redirected only if what decides that is intact.
func TestDamagedFramesAreNeverMistaken(t *testing.T) {
	r := newRig(t)
	good := frame(host4, 20)
	deciding := []int{0, 1, 2, 3, 4, 5, 12, 13, ipAt, ipAt + 7, ipAt + 9, 26, 27, 28, 29, 30, 31, 32, 33, udp4At, udp4At + 1, udp4At + 2, udp4At + 3, udp4At + 8, udp4At + 12, udp4At + 19}
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		f := bytes.Clone(good)
		for range 1 + random.IntN(3) {
			f[random.IntN(len(f))] ^= 1 << random.IntN(8)
		}
		if r.run(t, f) == "redirected" && slices.ContainsFunc(deciding, func(i int) bool { return f[i] != good[i] }) {
			t.Fatalf("redirected %x", f)
		}
	}
}
