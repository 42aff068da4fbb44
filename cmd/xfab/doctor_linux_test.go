package main

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestDoctorExaminesTheHostAndChangesNothing(t *testing.T) {
	h, _ := newPair(t, lab.LinkOptions{MTU: 1400, Queues: 2})
	doctor := func(opt lab.StartOptions) result { return runXfab(t, h.Namespace, opt, "doctor") }
	doctor(asRoot).says(t, exitDone, "ok kernel Linux", "ok privileges", "ok lab0 veth, MTU 1400, 2 queues", "fix: sudo xfab up lab0", "ok back end udp", "back end verbs")
	if attachedProgram(t, h) != 0 {
		t.Fatal("the doctor attached a program")
	}
	upInBackground(t, h, "--group", memberGroup).says(t, exitDone)
	doctor(asMember).says(t, exitDone, "ok privileges none are needed", "2 queues free", "ok back end xdp")
	doctor(asOutsider).says(t, exitDone, "warn privileges", "fix: sudo usermod -aG 61100", "warn back end xdp")

	labtest.Run(t, h.Namespace, "ethtool", "-K", lab.Interface, "gso", "off")
	labtest.Must(t, h.SetUp("lo", false))
	doctor(asRoot).says(t, exitFailed, "ethtool -K lab0 gso on", "FAIL back end udp", "ip link set lo up")
}

func TestDoctorWalksThePath(t *testing.T) {
	t.Parallel()
	nw := labtest.Routed(t, 2, lab.LinkOptions{})
	near, far := nw.Hosts[0], nw.Hosts[1]
	doctor := func(args ...string) result {
		return runXfab(t, near.Namespace, asRoot, append([]string{"doctor"}, args...)...)
	}
	doctor(far.IPv4.String()+":9000").says(t, exitFailed, "ok route", "via 198.18.1.254", "ok neighbour", "FAIL handshake nothing listens", "--listen :9000")

	startXfab(t, far.Namespace, asRoot, "bench", "--json")
	doctor(far.IPv6.String()).says(t, exitDone, "ok handshake", "ok kernel lane", "warn AF_XDP lane", "xfab up lab0", "path MTU")
	upInBackground(t, near).says(t, exitDone)
	labtest.Must(t, nw.Middle.SetMTU(far.Port, 1300))
	labtest.Must(t, far.SetMTU(lab.Interface, 1300))
	doctor(far.IPv4.String()).says(t, exitDone, "ok AF_XDP lane", "warn path MTU", "less than this host's 1500")

	secret := filepath.Join(t.TempDir(), "secret")
	labtest.Must(t, os.WriteFile(secret, []byte(pumpSecret+"\r\n"), 0o600))
	doctor(far.IPv4.String(), "--secret-file", secret).says(t, exitFailed, "FAIL handshake", "--secret-file")
}

func TestDoctorNamesTheStepThatFails(t *testing.T) {
	t.Parallel()
	if testing.Short() {
		t.Skip("waits for timeouts")
	}
	for name, words := range map[string][]string{
		"198.18.0.2": {"ok neighbour", "FAIL handshake no answer", "open UDP port 7640", "xfab bench"},
		"198.18.0.9": {"ok route", "FAIL neighbour 198.18.0.9 does not answer on lab0"},
		"198.19.0.1": {"FAIL route none to 198.19.0.1", "ip route add"},
		"no.invalid": {"FAIL name", "/etc/hosts"},
	} {
		t.Run(name, func(t *testing.T) {
			near, far := newPair(t, lab.LinkOptions{})
			labtest.Run(t, far.Namespace, "nft", "add table inet f { chain in { type filter hook input priority 0; udp dport 7640 drop; }; }")
			runXfab(t, near.Namespace, asRoot, "doctor", name).says(t, exitFailed, words...)
		})
	}
}

func TestDoctorSeesAFirewallThatAFXDPGoesRound(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for timeouts")
	}
	near, far := newPair(t, lab.LinkOptions{})
	upInBackground(t, far).says(t, exitDone)
	startXfab(t, far.Namespace, asRoot, "bench", "--json")
	labtest.Run(t, far.Namespace, "nft", "add table inet f { chain in { type filter hook input priority 0; udp dport 7640 drop; }; }")
	runXfab(t, near.Namespace, asRoot, "doctor", far.IPv4.String()).says(t, exitDone, "ok handshake", "warn kernel lane no answer", "firewall")
}

func TestIPsecIsWarnedOf(t *testing.T) {
	h, peer := newPair(t, lab.LinkOptions{})
	if r := upInBackground(t, h); strings.Contains(r.stdout, "IPsec") {
		t.Errorf("with no policy:\n%s", r.stdout)
	}
	err := h.Do(func() error {
		return netlink.XfrmPolicyAdd(&netlink.XfrmPolicy{
			Src: netlink.NewIPNet(h.IPv4.AsSlice()), Dst: netlink.NewIPNet(peer.IPv4.AsSlice()), Dir: netlink.XFRM_DIR_OUT,
			Tmpls: []netlink.XfrmPolicyTmpl{{Src: net.IPv4zero, Dst: net.IPv4zero, Proto: netlink.XFRM_PROTO_ESP}},
		})
	})
	if errors.Is(err, syscall.EPROTONOSUPPORT) {
		t.Skip("the kernel has no IPsec")
	}
	labtest.Must(t, err)
	upInBackground(t, h).says(t, exitDone, "warning this host has IPsec policies")
	runXfab(t, h.Namespace, asRoot, "doctor").says(t, exitDone, "warn IPsec")
}
