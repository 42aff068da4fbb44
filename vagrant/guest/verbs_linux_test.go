package guest

import (
	"encoding/binary"
	"net"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/fabric"
	_ "github.com/xfab-io/xfab/fabric/verbs"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestPingpongOnEveryBackend(t *testing.T) {
	for backend, network := range map[string]string{"xdp": "virtio", "udp": "virtio", "verbs": "roce"} {
		t.Run(backend, func(t *testing.T) {
			needNetwork(t, network)
			far.start(t, "pingpong -backend %s -listen %s", backend, farAddress[network])
			out := near.run(t, "pingpong -backend %s -n 20 %s", backend, farAddress[network])
			t.Log(out)
			wantWords(t, out, "20 round trips", "over "+backend, "read back")
		})
	}
}

func TestVerbsWithoutPrivilege(t *testing.T) {
	needNetwork(t, "roce")
	far.start(t, nobody+benchCommand+" --backend verbs")
	for _, r := range exercise(t, nobody, "verbs", farAddress["roce"]) {
		wantWords(t, r.PathDetail, "verbs on rxe0")
	}
}

// The kernel sometimes misses an ARP reply, and only the next, 5 s on, would be too late.
func TestVerbsDialsAnUnknownNeighbour(t *testing.T) {
	needNetwork(t, "roce")
	far.start(t, benchCommand+" --backend verbs")
	ep, err := fabric.Open(fabric.Config{Backend: "verbs"})
	labtest.Must(t, err)
	defer ep.Close()
	for range 12 {
		near.run(t, "ip neighbour flush dev roce")
		peer, err := ep.Connect(t.Context(), farAddress["roce"], []byte(bench.Greeting))
		labtest.Must(t, err)
		labtest.Must(t, peer.Close())
	}
}

func TestVerbsTypeOfServiceHoldsBothWays(t *testing.T) {
	needNetwork(t, "roce")
	far.start(t, benchCommand+" --backend verbs")
	roce, err := net.InterfaceByName("roce")
	labtest.Must(t, err)
	const everyProtocol = unix.ETH_P_ALL << 8 // in network order
	capture, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	labtest.Must(t, err)
	defer unix.Close(capture)
	labtest.Must(t, unix.Bind(capture, &unix.SockaddrLinklayer{Protocol: everyProtocol, Ifindex: roce.Index}))

	ep, err := fabric.Open(fabric.Config{Backend: "verbs", Options: map[string]string{"tos": "104"}})
	labtest.Must(t, err)
	defer ep.Close()
	_, err = ep.Connect(t.Context(), farAddress["roce"], []byte(bench.Greeting))
	labtest.Must(t, err)

	senders := map[byte]bool{}
	for ip := make([]byte, 64); ; {
		n, err := unix.Read(capture, ip)
		if err != nil {
			break
		}
		const udp, transport, reliableOpcodes = 20, 28, 0x20
		if n > transport && ip[0] == 0x45 && ip[9] == unix.IPPROTO_UDP && binary.BigEndian.Uint16(ip[udp+2:]) == 4791 && ip[transport] < reliableOpcodes {
			if senders[ip[15]] = true; ip[1] != 104 {
				t.Fatalf("a packet from %v has the type of service %d", net.IP(ip[12:16]), ip[1])
			}
		}
	}
	if len(senders) != 2 {
		t.Errorf("packets came from %v", senders)
	}
}

func TestVerbsSaysWhatIsMissing(t *testing.T) {
	needNetwork(t, "roce")
	client := benchCommand + " --backend verbs " + farAddress["roce"]
	near.refuses(t, "xfab bench --backend verbs --peer-timeout 3s 10.77.1.9", "10.77.1.9", "answer")
	near.refuses(t, client, "nothing listens at 10.77.1.2:7640")
	near.refuses(t, strings.Replace(nobody, "8388608", "65536", 1)+client, "locked memory, now 64 KiB", "ulimit -l")
	near.refuses(t, "unshare --mount sh -c 'mount -t tmpfs none /dev/infiniband; exec "+client+"'", "/dev/infiniband/rdma_cm is missing")

	const library = "/usr/lib/x86_64-linux-gnu/libibverbs.so.1"
	near.run(t, "mv %s %[1]s.hidden", library)
	near.undo(t, "mv %s.hidden %[1]s", library)
	near.refuses(t, client, "libibverbs.so.1", "apt-get install")
}
