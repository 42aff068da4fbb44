package guest

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/xsk"
)

func TestZeroCopy(t *testing.T) {
	up(t, "zerocopy")
	serveAndExercise(t, farAddress["zerocopy"])
	wantMode(t, agent.Native)
	if owners := far.status(t).Owners; len(owners) != 1 || !owners[0].ZeroCopy {
		t.Errorf("the server's queues are %+v, want one with zero-copy", owners)
	}
}

func TestZeroCopyIsDeclined(t *testing.T) {
	for name, c := range map[string]struct{ flag, user, mtu, why string }{
		"member":  {"--xdp-group=65534", nobody, "1500", "CAP_NET_RAW"},
		"root":    {"", "setpriv --bounding-set=-all ", "1500", "CAP_NET_RAW"},
		"generic": {"--mode=generic", "", "1500", "native mode"},
		"jumbo":   {"", "", "9000", "MTU"},
	} {
		t.Run(name, func(t *testing.T) {
			needNetwork(t, "zerocopy")
			runBoth(t, "ip link set zerocopy mtu "+c.mtu)
			t.Cleanup(func() { runBoth(t, "ip link set zerocopy mtu 1500") })
			up(t, "zerocopy", c.flag)
			far.start(t, "%s --backend xdp", c.user+benchCommand)
			wantXDP(t, exercise(t, c.user, "xdp", farAddress["zerocopy"]))
			if owners := far.status(t).Owners; len(owners) != 1 || owners[0].ZeroCopy {
				t.Errorf("the server's queues are %+v, want one in copy mode", owners)
			}
			wantWords(t, far.run(t, "xfab status | grep '^  copying'"), c.why)
		})
	}
}

// In zero-copy the device receives everything into the client's buffers, which a stopped client does not give back.
func TestZeroCopyClientThatStopsLeavesTheHostItsTraffic(t *testing.T) {
	const address, payload, headers = "10.77.6.1", 958, 42
	up(t, "zerocopy")
	device, err := agent.FindDevice("zerocopy")
	labtest.Must(t, err)
	port, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	labtest.Must(t, err)
	defer unix.Close(port)
	labtest.Must(t, unix.Bind(port, &unix.SockaddrInet4{Port: 9}))
	lease, err := agent.Claim(agent.Request{Socket: port, Ifindex: device.Index})
	labtest.Must(t, err)
	defer lease.Close()
	socket := lease.Sockets[0]
	if !socket.ZeroCopy() {
		t.Fatal("the socket copies")
	}

	// The socket is the agent's work. A program that needs no session fills it.
	near.run(t, "xfab down zerocopy")
	redirectByLength(t, device.Index, socket, headers+payload)
	fill := func() {
		before, err := socket.Stats()
		labtest.Must(t, err)
		for round, now := 0, before; now.RxRingFull == before.RxRingFull; round++ {
			if round == 20 {
				t.Errorf("the receive ring never overflowed: %+v", now)
				return
			}
			far.run(t, "bash -c 'dd if=/dev/zero bs=%d count=500 status=none >/dev/udp/%s/9'", payload, address)
			now, err = socket.Stats()
			labtest.Must(t, err)
		}
	}
	// The worst time to stop is while it holds a batch of frames, whose places in the ring are free again.
	fill()
	socket.Receive(make([][]byte, 64))
	socket.Pending()
	fill()

	far.run(t, "ping -q -c 1 -w 20 %s", address)
	listener, err := net.Listen("tcp", address+":0")
	labtest.Must(t, err)
	defer listener.Close()
	const size = 4 << 20 // several times the spare buffers
	received := make(chan int64, 1)
	go func() {
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			n, _ := io.Copy(io.Discard, conn) // the count tells
			received <- n
		}
	}()
	far.run(t, "timeout 60 bash -c 'head -c %d /dev/zero >/dev/tcp/%s/%d'", size, address, listener.Addr().(*net.TCPAddr).Port)
	select {
	case n := <-received:
		if n != size {
			t.Errorf("TCP brought %d bytes of %d", n, size)
		}
	case <-time.After(time.Minute):
		t.Error("TCP has stalled")
	}
}

// redirectByLength gives the socket the frames of that length, and the kernel all others.
func redirectByLength(t *testing.T, ifindex int, socket *xsk.Socket, length int32) {
	table, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.XSKMap, KeySize: 4, ValueSize: 4, MaxEntries: 1})
	labtest.Must(t, err)
	t.Cleanup(func() { _ = table.Close() })
	labtest.Must(t, table.Put(uint32(0), uint32(socket.FD())))
	const xdpPass = 2
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.XDP, AttachType: ebpf.AttachXDP, License: "MIT", Instructions: asm.Instructions{
		asm.FnXdpGetBuffLen.Call(), asm.JNE.Imm(asm.R0, length, "pass"),
		asm.LoadMapPtr(asm.R1, table.FD()), asm.Mov.Imm(asm.R2, 0), asm.Mov.Imm(asm.R3, 0), asm.FnRedirectMap.Call(), asm.Return(),
		asm.Mov.Imm(asm.R0, xdpPass).WithSymbol("pass"), asm.Return(),
	}})
	labtest.Must(t, err)
	defer program.Close()
	l, err := link.AttachXDP(link.XDPOptions{Program: program, Interface: ifindex, Flags: link.XDPDriverMode})
	labtest.Must(t, err)
	t.Cleanup(func() { _ = l.Close() })
}
