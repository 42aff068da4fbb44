package wire

import (
	"bytes"
	"errors"
	"net/netip"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/region"
)

func TestExpand(t *testing.T) {
	for _, c := range []struct {
		low        uint32
		near, want uint64
	}{
		{0, 0, 0},
		{7, 0, 7},
		{0xFFFFFFFF, 0, 0xFFFFFFFF},
		{2, 0xFFFFFFFE, 1<<32 + 2},
		{0xFFFFFFFE, 1<<32 + 2, 0xFFFFFFFE},
		{5, 3<<32 + 9, 3<<32 + 5},
	} {
		if got := Expand(c.low, c.near); got != c.want {
			t.Errorf("Expand(%#x, %#x) = %#x, want %#x", c.low, c.near, got, c.want)
		}
	}
}

func TestHeaderOfAnotherVersionIsStillRead(t *testing.T) {
	want := Header{Hello, ToSocket, 0x1122334455667789, 3}
	packet := want.Append(nil)
	packet[1]++
	if got, err := ParseHeader(packet); got != want || !errors.Is(err, ErrVersion) {
		t.Errorf("got %+v, %v", got, err)
	}
	if _, err := ParseHeader(packet[:HeaderSize-1]); !errors.Is(err, ErrForeign) {
		t.Errorf("a short packet gave %v", err)
	}
}

func TestProtectionNoticesEveryFlippedBit(t *testing.T) {
	for _, g := range []*Protection{nil, NewProtection([32]byte{1})} {
		plain := append(Header{Type: Data, Session: 9}.Append(make([]byte, 0, 64)), "the body"...)
		packet := g.Seal(plain, 5)
		if body, ok := g.Open(bytes.Clone(packet), 5); !ok || string(body) != "the body" {
			t.Fatalf("opened %q, %v", body, ok)
		}
		if hidden := !bytes.Contains(packet, []byte("body")); hidden != (g != nil) {
			t.Errorf("the body is hidden: %v", hidden)
		}
		for bit := range 8 * len(packet) {
			damaged := bytes.Clone(packet)
			damaged[bit/8] ^= 1 << (bit % 8)
			if _, ok := g.Open(damaged, 5); ok {
				t.Errorf("bit %d went unnoticed", bit)
			}
		}
	}
}

func TestAKeyServesOneEpoch(t *testing.T) {
	secret := [32]byte{1}
	sealer, opener := NewProtection(secret), NewProtection(secret)
	seal := func(number uint64) []byte {
		return sealer.Seal(append(Header{}.Append(make([]byte, 0, 64)), "the body"...), number)
	}
	const epoch = 1 << epochBits
	for _, number := range []uint64{epoch - 1, epoch, epoch - 2, 2 * epoch, 3, 1 << 40} {
		if _, ok := opener.Open(seal(number), number); !ok {
			t.Errorf("packet %d does not open", number)
		}
		if _, ok := opener.Open(seal(number), number+1<<32); ok {
			t.Errorf("packet %d opens under a later number", number)
		}
	}
}

func FuzzHeader(f *testing.F) {
	f.Add(AppendChecksum(Header{Data, AckNow, 1, 2}.Append(nil)))
	f.Fuzz(func(t *testing.T, packet []byte) {
		if h, err := ParseHeader(packet); err == nil && !bytes.HasPrefix(packet, h.Append(nil)) {
			t.Errorf("%+v is not how %x starts", h, packet)
		}
		if body, ok := Checked(packet); ok && len(body) != len(packet)-HeaderSize-ChecksumSize {
			t.Errorf("a body of %d bytes in %x", len(body), packet)
		}
	})
}

func TestSealWithIsSeal(t *testing.T) {
	for _, g := range []*Protection{nil, NewProtection([32]byte{1})} {
		for n := range 1100 {
			data := bytes.Repeat([]byte{byte(n), 1, 2}, n)[:n]
			start := append(Header{Type: Data}.Append(make([]byte, 0, 1200)), "twelve bytes"...)
			want := g.Seal(slices.Concat(start, data, make([]byte, TagSize))[:DataSize+n], 5)
			if got := start[:g.SealWith(start, data, 5)]; !bytes.Equal(got, want) {
				t.Fatalf("got %x, want %x", got, want)
			}
		}
	}
}

func everyOption() *Options {
	return &Options{
		Ranges: []Range{{100, 200}, {300, 400}}, Duplicate: 51, KeepaliveMillis: 250,
		Pings: [PingKinds]uint64{1, 2, 3, 4, 5}, Pongs: [PingKinds]uint64{6, 7, 8, 9, 10},
		Skip: 4000, SkipCause: uint64(region.Faulted), Abort: uint64(AbortSilence),
	}
}

func TestOptions(t *testing.T) {
	var got Options
	whole, unknown := everyOption().Append(nil), []byte{0xFF, 1, 2, 3, 4, 5, 6, 7, 8}
	if data, err := got.Parse(slices.Concat(unknown, whole, []byte("data"))); err != nil || string(data) != "data" || !reflect.DeepEqual(&got, everyOption()) {
		t.Errorf("got %+v, %q, %v", got, data, err)
	}
	for n := range whole {
		if _, err := got.Parse(whole[:n]); !errors.Is(err, ErrMalformed) {
			t.Errorf("the first %d bytes gave %v", n, err)
		}
	}
	if data, err := got.Parse(Pad(whole, 1000)); err != nil || len(data) > 0 {
		t.Errorf("padding gave %d bytes of data, and %v", len(data), err)
	}
	for n, want := range map[int]error{MaxRanges: nil, MaxRanges + 1: ErrMalformed} {
		if _, err := got.Parse((&Options{Ranges: make([]Range, n)}).Append(nil)); !errors.Is(err, want) {
			t.Errorf("%d ranges gave %v", n, err)
		}
	}
}

func FuzzOptions(f *testing.F) {
	f.Add(append(everyOption().Append(nil), "data"...))
	f.Add(Pad(new(Options).Append(nil), 20))
	f.Fuzz(func(t *testing.T, p []byte) {
		var first, second Options
		data, err := first.Parse(p)
		if err != nil {
			return
		}
		again, err := second.Parse(append(first.Append(nil), data...))
		if err != nil || !bytes.HasSuffix(p, data) || !bytes.Equal(data, again) || !reflect.DeepEqual(first, second) || len(first.Ranges) > MaxRanges {
			t.Errorf("%x reads as %+v, which reads back as %+v, %v", p, first, second, err)
		}
	})
}

func FuzzParams(f *testing.F) {
	f.Add(append(Params{NoGSO, time.Second, netip.IPv6Loopback(), 7640, 9, [17]byte{1}}.Append(nil), "from a later version"...))
	f.Fuzz(func(t *testing.T, b []byte) {
		p, err := ParseParams(b)
		if (err == nil) != (len(b) >= paramsSize) || p.PeerTimeout < 0 || err == nil && b[7] < 0x80 && !bytes.HasPrefix(b, p.Append(nil)) {
			t.Errorf("%x gave %+v, %v", b, p, err)
		}
	})
}
