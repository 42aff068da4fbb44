package labtest

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/lab"
)

// AF_XDP skips both ends' firewall and queueing, so every fault is made in the
// middle namespace, on the way out of the port that leads to a host.

// Faults gives the share of UDP frames, from 0 to 1, that meets each fault.
type Faults struct {
	Loss      float64
	Duplicate float64 // the second copy comes late
	Reorder   float64 // the frame comes late
	Corrupt   float64 // one bit of the payload is flipped, under a good UDP checksum
	// Late bounds how late a frame comes. The default is 2 ms.
	Late time.Duration
}

// FaultCounts says what really happened to the UDP frames.
type FaultCounts struct {
	Frames, Bytes                          uint64 // all that came, harmed or not
	Lost, Duplicated, Reordered, Corrupted uint64
}

// An Impairment harms the frames that cross a network's middle.
type Impairment struct {
	t      testing.TB
	middle *lab.Namespace
	table  string
	faults Faults

	duplicated, reordered, corrupted atomic.Uint64
}

var tables atomic.Int32 // makes the names of tables and taps unique

// Impair applies faults, frame by frame, to all UDP that crosses the middle of nw.
func Impair(t testing.TB, nw *lab.Network, f Faults) *Impairment {
	t.Helper()
	Segment(t, nw)
	if f.Late == 0 {
		f.Late = 2 * time.Millisecond
	}
	im := &Impairment{t: t, middle: nw.Middle, table: fmt.Sprint("impair", tables.Add(1)), faults: f}
	const scale = 1_000_000
	var rules strings.Builder
	for i, h := range nw.Hosts {
		// What nftables cannot do is done on a detour. The mark lets a frame by on its return.
		divert := ""
		if share := f.Duplicate + f.Reorder + f.Corrupt; share > 0 {
			tap := fmt.Sprintf("%s-%d", im.table, i)
			im.startDetour(tap)
			divert = fmt.Sprintf("numgen random mod %d < %.0f fwd to %q", scale, share*scale, tap)
			fmt.Fprintf(&rules, `chain back%d {
				type filter hook ingress device %q priority 0
				meta mark set 1 fwd to %q
			}
			`, i, tap, h.Port)
		}
		fmt.Fprintf(&rules, `chain out%d {
			type filter hook egress device %q priority 0
			meta mark 0 meta l4proto udp goto harm%[1]d
		}
		chain harm%[1]d {
			counter name frames
			numgen random mod %[3]d < %.0[4]f counter name lost drop
			%[5]s
		}
		`, i, h.Port, scale, f.Loss*scale, divert)
	}
	Run(t, nw.Middle, "nft", fmt.Sprintf("table netdev %s {\ncounter frames {}\ncounter lost {}\n%s}", im.table, &rules))
	return im
}

var counterLine = regexp.MustCompile(`counter (\w+) \{\s*packets (\d+) bytes (\d+)`)

// Counts reads the counters. Call it before Stop.
func (im *Impairment) Counts() FaultCounts {
	im.t.Helper()
	c := FaultCounts{Duplicated: im.duplicated.Load(), Reordered: im.reordered.Load(), Corrupted: im.corrupted.Load()}
	for _, m := range counterLine.FindAllStringSubmatch(Run(im.t, im.middle, "nft", "list table netdev "+im.table), -1) {
		frames, _ := strconv.ParseUint(m[2], 10, 64) // the pattern admits only digits
		if m[1] == "lost" {
			c.Lost = frames
		} else {
			c.Frames = frames
			c.Bytes, _ = strconv.ParseUint(m[3], 10, 64)
		}
	}
	return c
}

// Check fails the test unless each fault has hit at least half of its share of
// the frames, so that no test passes for want of faults. It needs thousands of frames.
func (im *Impairment) Check() {
	im.t.Helper()
	c, f := im.Counts(), im.faults
	im.t.Logf("faults: %+v", c)
	rare := func(count uint64, share float64) bool { return float64(count) < share*float64(c.Frames)/2 }
	if c.Frames == 0 || rare(c.Lost, f.Loss) || rare(c.Duplicated, f.Duplicate) || rare(c.Reordered, f.Reorder) || rare(c.Corrupted, f.Corrupt) {
		im.t.Errorf("the faults %+v did not happen as asked", f)
	}
}

// Stop ends the faults.
func (im *Impairment) Stop() {
	im.t.Helper()
	Run(im.t, im.middle, "nft", "delete table netdev "+im.table)
}

// Segment makes every host send single frames, as on a wire. Otherwise a
// GSO batch crosses veth whole, and meets each fault as one.
func Segment(t testing.TB, nw *lab.Network) {
	t.Helper()
	for _, h := range nw.Hosts {
		l, err := h.Netlink.LinkByName(lab.Interface)
		Must(t, err)
		Must(t, h.Netlink.LinkSetGSOMaxSegs(l, 1))
	}
}

// Cut silently drops every frame to and from h, whose carrier stays up, until
// mend is called. mend returns how many frames were dropped.
func Cut(t testing.TB, nw *lab.Network, h *lab.Host) (mend func() (dropped uint64)) {
	t.Helper()
	im := &Impairment{t: t, middle: nw.Middle, table: fmt.Sprint("cut", tables.Add(1))}
	Run(t, nw.Middle, "nft", fmt.Sprintf(`table netdev %s {
		counter lost {}
		chain from { type filter hook ingress device %[2]q priority -1; counter name lost drop; }
		chain towards { type filter hook egress device %[2]q priority -1; counter name lost drop; }
	}`, im.table, h.Port))
	return sync.OnceValue(func() uint64 {
		defer im.Stop()
		return im.Counts().Lost
	})
}

// Bottleneck limits the traffic towards h, Ethernet headers included, behind a
// queue that drops what would wait longer than delay.
func Bottleneck(t testing.TB, nw *lab.Network, h *lab.Host, bitsPerSecond int64, delay time.Duration) {
	t.Helper()
	Segment(t, nw)
	// The bucket holds half a millisecond's worth, so that a late timer costs no throughput.
	burst := max(bitsPerSecond/8/2000, 10_000)
	Run(t, nw.Middle, "tc", "qdisc", "replace", "dev", h.Port, "root", "tbf",
		"rate", fmt.Sprint(bitsPerSecond, "bit"), "burst", fmt.Sprint(burst), "latency", fmt.Sprint(delay.Microseconds(), "us"))
}
