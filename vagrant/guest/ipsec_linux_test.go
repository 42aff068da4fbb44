package guest

import (
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// protect gives a guest ESP for all UDP between the two.
func protect(t *testing.T, m machine, own, other string) {
	t.Helper()
	const key = "0x000102030405060708090a0b0c0d0e0f10111213"
	m.undo(t, "ip xfrm policy flush; ip xfrm state flush")
	for direction, ends := range map[string]string{"out": "src " + own + " dst " + other, "in": "src " + other + " dst " + own} {
		m.run(t, `ip xfrm state add %s proto esp spi 7 aead "rfc4106(gcm(aes))" %s 128; ip xfrm policy add %[1]s proto udp dir %[3]s tmpl proto esp`,
			ends, key, direction)
	}
}

// redirected is how many packets a guest's program has taken. It cannot take one that is encrypted.
func redirected(t *testing.T, m machine) uint64 {
	packets := m.status(t).Packets
	return packets.Redirected + packets.Answered
}

// refusedInClear is how many packets a guest's kernel has dropped for coming without the ESP that a policy asks for.
func refusedInClear(t *testing.T, m machine) int {
	n, err := strconv.Atoi(strings.Fields(m.run(t, "grep XfrmInTmplMismatch /proc/net/xfrm_stat"))[1])
	labtest.Must(t, err)
	return n
}

func TestIPsecIsNeverBypassed(t *testing.T) {
	const own = "10.77.2.1"
	other := farAddress["virtio"]
	up(t, "virtio")
	far.start(t, benchCommand)
	ep, err := fabric.Open(fabric.Config{PeerTimeout: time.Minute})
	labtest.Must(t, err)
	defer ep.Close()
	p, err := ep.Connect(t.Context(), other, []byte(bench.Greeting))
	labtest.Must(t, err)
	await := func(what string, ok func(fabric.Path) bool) {
		t.Helper()
		for deadline := time.Now().Add(30 * time.Second); !ok(p.Path()); time.Sleep(20 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("waiting for %s, the path is %v", what, p.Path())
			}
		}
	}
	await("AF_XDP", func(path fabric.Path) bool { return path.Send == "xdp" && path.Receive == "xdp" })

	// The policy comes later, and at first on one side, which must refuse the other's clear packets.
	protect(t, near, own, other)
	await("the policy", func(path fabric.Path) bool { return path.Send == "udp" && strings.Contains(path.Why, "IPsec") })
	before := redirected(t, near)
	for deadline, refused := time.Now().Add(30*time.Second), refusedInClear(t, near); refusedInClear(t, near) == refused; {
		if time.Now().After(deadline) {
			t.Fatal("the kernel saw no clear packet to refuse")
		}
	}
	protect(t, far, other, own)
	heard := p.Stats().ReceivedKernel
	await("the peer", func(fabric.Path) bool { return p.Stats().ReceivedKernel > heard })
	labtest.Must(t, ep.Close())

	farBefore, clear := redirected(t, far), refusedInClear(t, far)
	wantUDP(t, exercise(t, "", "auto", other), "") // it may be over before its sockets, which bring the reason, have come
	// The policy is for UDP alone, so bulk must not move to TCP.
	bulk := measure(t, benchCommand+" %s --op write --test bw --size 512k --count 4 --window 1", other)
	if detail := bulk[0].PathDetail; strings.Contains(detail, "bulk by tcp") || !strings.Contains(detail, "wraps UDP but not TCP") {
		t.Errorf("bulk took %s", detail)
	}
	near.refuses(t, benchCommand+" --backend xdp "+other, "IPsec")
	if redirected(t, near) != before || redirected(t, far) != farBefore || refusedInClear(t, far) != clear {
		t.Error("packets were sent or taken in clear")
	}
}
