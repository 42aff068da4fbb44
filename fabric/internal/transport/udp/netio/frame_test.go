package netio

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

// plainChecksum is RFC 1071 as written.
func plainChecksum(parts ...[]byte) uint16 {
	sum := 0
	for i, b := range slices.Concat(parts...) {
		sum += int(b) << (8 * (1 - i%2))
	}
	for sum > 0xFFFF {
		sum = sum>>16 + sum&0xFFFF
	}
	return uint16(sum)
}

var (
	from4, to4 = netip.MustParseAddrPort("198.18.0.1:50000"), netip.MustParseAddrPort("198.18.0.2:7640")
	from6, to6 = netip.MustParseAddrPort("[2001:2::1]:50000"), netip.MustParseAddrPort("[2001:2::2]:7640")
)

// kernelFrame is a frame as the kernel might send it, with two bytes of payload.
func kernelFrame(from, to netip.AddrPort) []byte {
	ip := []byte{0x08, 0x00, 0x45, 0xB8, 0, 30, 0x12, 0x34, 0x40, 0, 33, protocolUDP, 0x56, 0x78}
	if to.Addr().Is6() {
		ip = []byte{0x86, 0xDD, 0x6B, 0x81, 0x23, 0x45, 0, 10, protocolUDP, 33}
	}
	ports := be.AppendUint16(be.AppendUint16(nil, from.Port()), to.Port())
	return slices.Concat([]byte{2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1}, ip, from.Addr().AsSlice(), to.Addr().AsSlice(), ports, []byte{0, 10, 0x9A, 0xBC, 1, 2})
}

func templateOf(from, to netip.AddrPort) template {
	t, _, _, _ := newTemplate(kernelFrame(from, to), 2)
	return t
}

func TestATemplateRepeatsOnlyAPlainFrame(t *testing.T) {
	for from, to := range map[netip.AddrPort]netip.AddrPort{from4: to4, from6: to6} {
		frame := kernelFrame(from, to)
		got, gotFrom, gotTo, ok := newTemplate(frame, 2)
		if !ok || gotFrom != from || gotTo != to || got.hopLimit() != 33 || !bytes.Equal(got.bytes[:ethernetSize+2], frame[:ethernetSize+2]) {
			t.Errorf("%x became %x, from %v to %v", frame, got.bytes, gotFrom, gotTo)
		}
		for name, other := range map[string][]byte{
			"no Ethernet header": frame[ethernetSize:],
			"a label":            slices.Concat(frame[:12], []byte{0x88, 0x47, 0, 1, 1, 64}, frame[ethernetSize:]),
			"IP in IP":           slices.Concat(frame[:ethernetSize+ipv4Size], frame[ethernetSize:]),
			"cut short":          frame[:1],
		} {
			if _, _, _, ok := newTemplate(other, 2); ok {
				t.Errorf("to %v, with %s: taken", to, name)
			}
		}
	}
}

func frameOf(from, to netip.AddrPort, payload []byte) []byte {
	t := templateOf(from, to)
	frame := append(make([]byte, t.size), payload...)
	t.finish(frame)
	return frame
}

func TestFramesHaveTrueChecksumsAndParseBack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		// Runs of 0xFF make the most carries.
		unit := rapid.SliceOfN(rapid.OneOf(rapid.Byte(), rapid.Just[byte](0xFF)), 1, 200).Draw(t, "unit")
		payload := bytes.Repeat(unit, rapid.IntRange(1, 45).Draw(t, "repeats"))
		for from, to := range map[netip.AddrPort]netip.AddrPort{from4: to4, from6: to6} {
			frame := frameOf(from, to, payload)
			ip := frame[ethernetSize:]
			sum := plainChecksum(ip[:ipv4Size])
			if to.Addr().Is6() {
				sum = plainChecksum(ip[4:6], []byte{0, protocolUDP}, ip[8:])
			}
			var a Arrival
			// Ethernet may pad a frame.
			reason := parseFrame(append(frame, 0, 0), to.Port(), &a)
			if sum != 0xFFFF || reason != kept || !bytes.Equal(a.Data, payload) || a.Remote != from || a.Local != to.Addr() {
				t.Fatalf("to %v: sum %#x, reason %d, arrival %+v", to, sum, reason, a)
			}
		}
	})
}

func TestZeroChecksumIsSentAsOnes(t *testing.T) {
	const field = ethernetSize + ipv6Size + 6
	// A payload that equals the checksum without it makes the sum zero.
	payload := frameOf(from6, to6, []byte{0, 0})[field : field+2]
	if got := be.Uint16(frameOf(from6, to6, payload)[field:]); got != 0xFFFF {
		t.Errorf("checksum %#x", got)
	}
}

func TestBadFramesAreDropped(t *testing.T) {
	for name, c := range map[string]struct {
		v6    bool
		at    int // from the IP header
		bytes []byte
	}{
		"not IP":            {false, -2, []byte{0x08, 0x06}},
		"wrong version":     {false, 0, []byte{0x65}},
		"short header":      {false, 0, []byte{0x44}},
		"long header":       {false, 0, []byte{0x4F}},
		"longer than frame": {false, 2, []byte{1, 0}},
		"first fragment":    {false, 6, []byte{0x20, 0}},
		"later fragment":    {false, 6, []byte{0, 1}},
		"TCP":               {false, 9, []byte{6}},
		"bad checksum":      {false, 10, []byte{0, 1}},
		"from loopback":     {false, 12, []byte{127}},
		"from multicast":    {false, 12, []byte{224}},
		"from broadcast":    {false, 12, []byte{255, 255, 255, 255}},
		"from port 0":       {false, 20, []byte{0, 0}},
		"other port":        {false, 22, []byte{0, 53}},
		"UDP too long":      {false, 24, []byte{0, 29}},
		"UDP too short":     {false, 24, []byte{0, 7}},
		"6: too long":       {true, 4, []byte{0, 29}},
		"6: too short":      {true, 4, []byte{0, 7}},
		"6: fragment":       {true, 6, []byte{44}},
		"6: from multicast": {true, 8, []byte{0xFF}},
		"6: from mapped":    {true, 8, netip.MustParseAddr("::ffff:10.0.0.1").AsSlice()},
	} {
		frame := frameOf(from4, to4, make([]byte, 20))
		if c.v6 {
			frame = frameOf(from6, to6, make([]byte, 20))
		}
		copy(frame[ethernetSize+c.at:], c.bytes)
		if ip := frame[ethernetSize:]; !c.v6 && name != "bad checksum" {
			be.PutUint16(ip[10:], ^plainChecksum(ip[:10], ip[12:ipv4Size]))
		}
		if parseFrame(frame, to4.Port(), &Arrival{}) == kept {
			t.Errorf("%s: kept", name)
		}
	}
}

func FuzzParseFrame(f *testing.F) {
	for _, frame := range [][]byte{frameOf(from4, to4, []byte("payload")), frameOf(from6, to6, []byte("payload"))} {
		for n := range frame {
			f.Add(frame[:n+1])
		}
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		var a Arrival
		if parseFrame(slices.Clip(frame), to4.Port(), &a) == kept && (len(a.Data) == 0 || !a.Remote.IsValid() || !a.Local.IsValid()) {
			t.Errorf("kept as %+v", a)
		}
	})
}

func BenchmarkFrame(b *testing.B) {
	for _, c := range [][2]netip.AddrPort{{from4, to4}, {from6, to6}} {
		for _, size := range []int{96, 1452} {
			t, frame := templateOf(c[0], c[1]), frameOf(c[0], c[1], make([]byte, size))
			b.Run(fmt.Sprint("finish/", c[1].Addr(), "/", size), func(b *testing.B) {
				for b.Loop() {
					t.finish(frame)
				}
			})
			b.Run(fmt.Sprint("parse/", c[1].Addr(), "/", size), func(b *testing.B) {
				var a Arrival
				for b.Loop() {
					parseFrame(frame, c[1].Port(), &a)
				}
			})
		}
	}
}
