package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestDoctorExaminesTheHostAndChangesNothing(t *testing.T) {
	h, _ := newPair(t, lab.LinkOptions{MTU: 1400, Queues: 2})
	doctor := func(opt lab.StartOptions) result { return runXfab(t, h.Namespace, opt, "doctor") }
	doctor(asRoot).says(t, exitDone, "ok kernel Linux", "ok privileges", "ok lab0 veth, MTU 1400, 2 queues", "fix: sudo xfab up lab0", "ok back end udp", "ok back end shm", "back end verbs")
	if attachedProgram(t, h) != 0 {
		t.Fatal("the doctor attached a program")
	}
	upInBackground(t, h, "--xdp-group", memberGroup).says(t, exitDone)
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
	doctor(far.IPv6.String()).says(t, exitDone, "ok handshake", "ok kernel UDP", "ok TCP carries", "warn AF_XDP link", "xfab up lab0", "path MTU")
	upInBackground(t, near).says(t, exitDone)
	labtest.Must(t, nw.Middle.SetMTU(far.Port, 1300))
	labtest.Must(t, far.SetMTU(lab.Interface, 1300))
	doctor(far.IPv4.String()).says(t, exitDone, "ok AF_XDP link", "warn path MTU", "less than this host's 1500")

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
			if name == far.IPv4.String() { // AF_XDP must not go round the rule
				upInBackground(t, far).says(t, exitDone)
				startXfab(t, far.Namespace, asRoot, "bench", "--json")
			}
			labtest.Run(t, far.Namespace, "nft", "add table inet f { chain in { type filter hook input priority 0; meta l4proto { udp, tcp } th dport 7640 drop; }; }")
			runXfab(t, near.Namespace, asRoot, "doctor", name).says(t, exitFailed, words...)
		})
	}
}

// limited runs the command as root without CAP_IPC_LOCK, and with so many bytes to lock.
func limited(t *testing.T, h *lab.Host, memlock int, args ...string) result {
	t.Helper()
	labtest.NeedTool(t, "prlimit")
	labtest.NeedTool(t, "setpriv")
	self, err := os.Executable()
	labtest.Must(t, err)
	cmd := exec.Command("prlimit", append([]string{fmt.Sprint("--memlock=", memlock), "setpriv", "--bounding-set=-ipc_lock", self}, args...)...)
	cmd.Env = xfabCommand().Env
	return runProcess(t, h.Namespace, asRoot, cmd)
}

func TestTooLittleLockableMemoryIsTold(t *testing.T) {
	h, _ := newPair(t, lab.LinkOptions{Queues: 2})
	t.Cleanup(func() { runXfab(t, h.Namespace, asRoot, "down", lab.Interface) })
	limited(t, h, 64<<10, "up", lab.Interface).complains(t, exitFailed, "no AF_XDP socket", "ulimit -l", "CAP_IPC_LOCK")
	if attachedProgram(t, h) != 0 {
		t.Fatal("a program is attached that can serve nobody")
	}
	limited(t, h, 64<<10, "doctor").says(t, exitDone, "warn lab0 no AF_XDP socket", "warn back end xdp")

	limited(t, h, 8<<20, "up", lab.Interface, "--xdp-group", memberGroup).says(t, exitDone, "8192 KiB covers 1 of 2 queues")
	runXfab(t, h.Namespace, asMember, "doctor").says(t, exitDone, "covers 1 of 2 queues", "ok back end xdp")
	// A queue now needs 12 MiB.
	labtest.Must(t, h.SetMTU(lab.Interface, 3000))
	runXfab(t, h.Namespace, asMember, "doctor").says(t, exitDone, "warn lab0 its agent gives no socket", "memlock", "warn back end xdp")
}
