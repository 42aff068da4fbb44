package labtest_test

import (
	"bytes"
	"encoding/binary"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

const datagramLen, batchLen = 1000, 20

// A flow sends numbered datagrams from one host to another, in GSO batches.
type flow struct {
	t        *testing.T
	from, to *net.UDPConn
	sent     uint64
}

func newFlow(t *testing.T, nw *lab.Network, ip netip.Addr) *flow {
	f := &flow{t: t}
	addr := net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip, 9))
	labtest.Must(t, nw.Hosts[1].Do(func() (err error) { f.to, err = net.ListenUDP("udp", addr); return err }))
	labtest.Must(t, nw.Hosts[0].Do(func() (err error) { f.from, err = net.DialUDP("udp", nil, addr); return err }))
	t.Cleanup(func() { f.from.Close(); f.to.Close() })
	f.setOption(f.to, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 64<<20)
	f.setOption(f.from, unix.SOL_UDP, unix.UDP_SEGMENT, datagramLen)
	f.send(1) // resolves the neighbour
	f.receive(batchLen)
	return f
}

func (f *flow) setOption(c *net.UDPConn, level, option, value int) {
	raw, err := c.SyscallConn()
	labtest.Must(f.t, err)
	labtest.Must(f.t, raw.Control(func(fd uintptr) { labtest.Must(f.t, unix.SetsockoptInt(int(fd), level, option, value)) }))
}

func (f *flow) send(batches int) {
	for range batches {
		var batch []byte
		for range batchLen {
			f.sent++
			batch = append(batch, bytes.Repeat(binary.BigEndian.AppendUint64(nil, f.sent), datagramLen/8)...)
		}
		_, err := f.from.Write(batch)
		labtest.Must(f.t, err)
	}
}

// receive takes count datagrams and returns the numbers of the intact ones.
func (f *flow) receive(count uint64) (numbers []uint64) {
	labtest.Must(f.t, f.to.SetReadDeadline(time.Now().Add(time.Minute)))
	buf := make([]byte, datagramLen)
	for range count {
		_, err := f.to.Read(buf)
		labtest.Must(f.t, err)
		if bytes.Equal(buf[8:], buf[:datagramLen-8]) {
			numbers = append(numbers, binary.BigEndian.Uint64(buf))
		}
	}
	return numbers
}

func TestFaultsHitSingleFramesAsCounted(t *testing.T) {
	const frames = 200 * batchLen
	bridged, routed := labtest.Bridged(t, 2, lab.LinkOptions{}), labtest.Routed(t, 2, lab.LinkOptions{})
	for nw, ip := range map[*lab.Network]netip.Addr{bridged: bridged.Hosts[1].IPv4, routed: routed.Hosts[1].IPv6} {
		f := newFlow(t, nw, ip)
		im := labtest.Impair(t, nw, labtest.Faults{Loss: 0.1, Duplicate: 0.05, Reorder: 0.05, Corrupt: 0.05})
		f.send(frames / batchLen)

		// Every frame that was not lost arrives; so do the duplicates, counted as they are made.
		var got []uint64
		var c labtest.FaultCounts
		arrived := uint64(0)
		for {
			c = im.Counts()
			due := frames - c.Lost + c.Duplicated - arrived
			if due == 0 {
				break
			}
			got = append(got, f.receive(due)...)
			arrived += due
		}
		im.Check()
		seen, overtaken := map[uint64]bool{}, 0
		for i, n := range got {
			if i > 0 && n < got[i-1] && !seen[n] {
				overtaken++
			}
			seen[n] = true
		}
		if c.Frames != frames || uint64(len(seen)) != frames-c.Lost-c.Corrupted || overtaken == 0 {
			t.Errorf("to %s: %d of %d arrived intact and %d were overtaken, but the counts are %+v", ip, len(seen), frames, overtaken, c)
		}
	}
}

func TestCutDropsUntilMended(t *testing.T) {
	nw := labtest.Bridged(t, 2, lab.LinkOptions{})
	f := newFlow(t, nw, nw.Hosts[1].IPv4)
	for _, h := range nw.Hosts {
		mend := labtest.Cut(t, nw, h)
		f.send(1)
		dropped, next := mend(), f.sent+1
		f.send(1)
		if first := f.receive(batchLen)[0]; dropped == 0 || first != next {
			t.Errorf("%s: %d dropped, then datagram %d; want %d", h.Name, dropped, first, next)
		}
	}
}

func TestBottleneckHoldsTrafficBack(t *testing.T) {
	const rate, batches = 8_000_000, 5
	nw := labtest.Bridged(t, 2, lab.LinkOptions{})
	f := newFlow(t, nw, nw.Hosts[1].IPv4)
	labtest.Bottleneck(t, nw, nw.Hosts[1], rate, time.Second)
	start := time.Now()
	f.send(batches)
	f.receive(batches * batchLen)
	if took, least := time.Since(start), time.Second*(batches-1)*batchLen*datagramLen*8/rate; took < least {
		t.Errorf("took %v, less than the %v that the rate allows", took, least)
	}
}
