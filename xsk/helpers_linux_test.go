package xsk

import (
	"bytes"
	"encoding/binary"
	"errors"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

const hangTimeout = 30 * time.Second

var must = labtest.Must

// end is one end of a veth pair, whose every frame goes to the socket in its table.
type end struct {
	*lab.Host
	ifindex int
	table   *ebpf.Map
}

// newWire makes a link on which nothing travels but what the test sends.
func newWire(t testing.TB, mtu int, mode link.XDPAttachFlags) (a, b end) {
	var ends [2]end
	for i := range ends {
		n := labtest.Namespace(t, "end")
		must(t, n.Sysctl("net.ipv6.conf.default.disable_ipv6", "1"))
		ends[i].Host = &lab.Host{Namespace: n}
	}
	must(t, lab.Veth(ends[0].Namespace, lab.Interface, ends[1].Namespace, lab.Interface, lab.LinkOptions{MTU: mtu}))
	for i := range ends {
		ends[i].redirectAll(t, mode)
	}
	return ends[0], ends[1]
}

func (e *end) redirectAll(t testing.TB, mode link.XDPAttachFlags) {
	eventually(t, "the link is up", func() bool {
		device, err := e.Netlink.LinkByName(lab.Interface)
		must(t, err)
		e.ifindex = device.Attrs().Index
		return device.Attrs().OperState == netlink.OperUp
	})
	var err error
	e.table, err = ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.XSKMap, KeySize: 4, ValueSize: 4, MaxEntries: 1})
	must(t, err)
	t.Cleanup(func() { _ = e.table.Close() })
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: ebpf.XDP, AttachType: ebpf.AttachXDP, Flags: unix.BPF_F_XDP_HAS_FRAGS, License: "MIT",
		Instructions: asm.Instructions{
			asm.LoadMapPtr(asm.R1, e.table.FD()), asm.Mov.Imm(asm.R2, 0), asm.Mov.Imm(asm.R3, 0),
			asm.FnRedirectMap.Call(), asm.Return(),
		},
	})
	must(t, err)
	defer program.Close()
	must(t, e.Do(func() error {
		l, err := link.AttachXDP(link.XDPOptions{Program: program, Interface: e.ifindex, Flags: mode})
		if err == nil {
			t.Cleanup(func() { _ = l.Close() })
		}
		return err
	}))
}

func (e end) tryOpen(cfg Config) (s *Socket, err error) {
	cfg.Ifindex = e.ifindex
	err = e.Do(func() (err error) { s, err = Open(cfg); return err })
	return s, err
}

// open waits out the release of the queue's last socket.
func (e end) open(t testing.TB, cfg Config) *Socket {
	t.Helper()
	var s *Socket
	var err error
	eventually(t, "the queue is free", func() bool {
		s, err = e.tryOpen(cfg)
		return !errors.Is(err, unix.EBUSY)
	})
	must(t, err)
	t.Cleanup(func() { _ = s.Close() })
	must(t, e.table.Put(uint32(0), uint32(s.FD())))
	return s
}

func eventually(t testing.TB, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(hangTimeout); !ok(); time.Sleep(100 * time.Microsecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never: %s", what)
		}
	}
}

// fill makes frame number n: a local experimental type, then bytes that depend on n and on their place.
func fill(frame []byte, n int) []byte {
	for i := range frame {
		frame[i] = byte(n + i + i>>8)
	}
	binary.BigEndian.PutUint16(frame[12:], 0x88B5)
	binary.BigEndian.PutUint32(frame[14:], uint32(n))
	return frame
}

func send(t testing.TB, s *Socket, first int, sizes ...int) {
	t.Helper()
	for i, size := range sizes {
		var room []byte
		eventually(t, "a buffer is free", func() bool {
			if room = s.Buffer(size); room == nil {
				must(t, s.Flush())
			}
			return room != nil
		})
		s.Commit(len(fill(room, first+i)))
	}
	eventually(t, "all is sent", func() bool {
		must(t, s.Flush())
		return s.Unsent() == 0
	})
}

func expect(t testing.TB, s *Socket, first int, sizes ...int) {
	t.Helper()
	frames := make([][]byte, 48)
	for done := 0; done < len(sizes); {
		n := 0
		eventually(t, "a frame arrives", func() bool {
			n = s.Receive(frames[:min(len(frames), len(sizes)-done)])
			return n > 0
		})
		for _, frame := range frames[:n] {
			if want := fill(make([]byte, sizes[done]), first+done); !bytes.Equal(frame, want) {
				t.Fatalf("frame %d: got %d bytes %.24x, want %d bytes %.24x", first+done, len(frame), frame, len(want), want)
			}
			done++
		}
	}
}
