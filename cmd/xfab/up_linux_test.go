package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func newPair(t *testing.T, opt lab.LinkOptions) (a, b *lab.Host) {
	t.Parallel()
	nw := labtest.Pair(t, opt)
	return nw.Hosts[0], nw.Hosts[1]
}

// upInBackground leaves an agent that ends with the test.
func upInBackground(t *testing.T, h *lab.Host, flags ...string) result {
	t.Helper()
	t.Cleanup(func() { runXfab(t, h.Namespace, asRoot, "down", lab.Interface) })
	return runXfab(t, h.Namespace, asRoot, append([]string{"up", lab.Interface}, flags...)...)
}

func attachedProgram(t *testing.T, h *lab.Host) uint32 {
	t.Helper()
	link, err := h.Netlink.LinkByName(lab.Interface)
	labtest.Must(t, err)
	return link.Attrs().Xdp.ProgId
}

func TestUpAndDownMayBeRepeated(t *testing.T) {
	h, _ := newPair(t, lab.LinkOptions{Queues: 2})
	xfab := func(args ...string) result { return runXfab(t, h.Namespace, asRoot, args...) }
	xfab("up").says(t, exitDone, fmt.Sprintf("lab0 veth %s 1500 2 would try generic mode", h.IPv4))
	if attachedProgram(t, h) != 0 {
		t.Fatal("listing attached a program")
	}

	upInBackground(t, h, "--group", memberGroup, "--quota", "64 MiB").says(t, exitDone, "lab0 is up: generic mode, 2 queues", "why on veth", "cost other", "61100 by rings, with 64 MiB", "copying")
	xfab("status").says(t, exitDone, "mode on veth", "copying")
	id := attachedProgram(t, h)
	xfab("up", "lab0").says(t, exitDone, "is up already")
	xfab("up", "lab0", "--mode", "Generic", "--group", memberGroup).says(t, exitDone, "is up already")
	xfab("up", "lab0", "--mode", "native").complains(t, exitFailed, "another --mode", "xfab down lab0")
	xfab("up", "lab0", "--foreground").complains(t, exitFailed, "up already")
	xfab("up").says(t, exitDone, "up, generic mode")
	xfab("down").complains(t, exitUsage, "lab0 is up")
	runXfab(t, h.Namespace, asMember, "down", "lab0").complains(t, exitFailed, "only root", "sudo")
	if now := attachedProgram(t, h); id == 0 || now != id {
		t.Fatalf("program %d became %d", id, now)
	}

	xfab("down", "lab0").says(t, exitDone, "xfab is off lab0")
	if attachedProgram(t, h) != 0 {
		t.Fatal("the program is still attached")
	}
	xfab("down", "lab0").says(t, exitDone, "nothing was changed")
	upInBackground(t, h, "--mode", "native").says(t, exitDone, "native mode", "segmentation offload")
	xfab("__complete", "down", "").saysFirst(t, "lab0")
}

func (r result) saysFirst(t *testing.T, line string) {
	t.Helper()
	if !strings.HasPrefix(r.stdout, line+"\n") {
		t.Errorf("want %q first in\n%s", line, r.stdout)
	}
}

func TestHostCommandsNameCauseAndRemedy(t *testing.T) {
	h, _ := newPair(t, lab.LinkOptions{})
	labtest.Must(t, h.Netlink.LinkAdd(&netlink.Vxlan{LinkAttrs: netlink.LinkAttrs{Name: "vx0"}, VxlanId: 1}))
	for _, c := range []struct {
		line   string
		status int
		words  []string
	}{
		{"up eth9", exitFailed, []string{`no interface "eth9"`, "lab0"}},
		{"down \x1b[2J", exitFailed, []string{`no interface "\x1b[2J"`}},
		{"up lo", exitFailed, []string{"not an Ethernet interface", "kernel UDP"}},
		{"up vx0 --mode native", exitFailed, []string{"does not support XDP in native mode", "--mode generic"}},
		{"up lab0 --group no-such-group", exitFailed, []string{"no group", "groupadd"}},
		{"up lab0 --metrics 192.0.2.1:9640", exitFailed, []string{"--metrics", "address of this host"}},
		{"up lab0 --metrics 9640", exitUsage, []string{"HOST:PORT"}},
		{"up lab0 --mode fast", exitUsage, []string{"auto, native, generic or tc"}},
		{"up lab0 --quota 256", exitUsage, []string{"at least 6 MiB"}},
		{"up lab0 eth9", exitFailed, []string{`no interface "eth9"`}},
		{"up lab0 vx0 --mode native", exitFailed, []string{"vx0", "native mode"}},
		{"up lab0 --xdp-group no-such-group", exitFailed, []string{"no group"}},
		{"status lab0", exitUsage, []string{"--help"}},
		{"doctor 198.18.0.2:99999", exitUsage, []string{"port"}},
		{"doctor a[b", exitUsage, []string{"not an address"}},
	} {
		runXfab(t, h.Namespace, asRoot, strings.Fields(c.line)...).complains(t, c.status, c.words...)
	}
	runXfab(t, h.Namespace, asOutsider, "up", "lab0").complains(t, exitFailed, "needs root", "sudo")
	if attachedProgram(t, h) != 0 {
		t.Error("a failed command left a program")
	}
}

func TestABridgeGetsTCAndItsPortsNothing(t *testing.T) {
	h, _ := newPair(t, lab.LinkOptions{})
	labtest.Must(t, h.Bridge("br0", lab.Interface))
	labtest.Must(t, h.AddAddr("br0", netip.MustParsePrefix("198.19.0.1/24")))
	xfab := func(args ...string) result { return runXfab(t, h.Namespace, asRoot, args...) }
	t.Cleanup(func() { xfab("down", "br0", lab.Interface) })
	xfab("up", lab.Interface).complains(t, exitFailed, "a port of the bridge br0", "xfab up br0")
	xfab("up", "br0", "--mode", "generic").complains(t, exitFailed, "is a bridge", "rings")
	xfab("up").says(t, exitDone, "of no use: it is a port", "would try tc mode")
	xfab("doctor").says(t, exitDone, "no agent serves br0", "xfab up br0")
	xfab("up", "br0", "--xdp-group", memberGroup).says(t, exitDone, "br0 is up: tc mode, rings only", "why br0 is a bridge", memberGroup+" by rings")
	runXfab(t, h.Namespace, asMember, "doctor").says(t, exitDone, "tc mode, gives you a ring")
}

func TestSeveralInterfacesInOneCommand(t *testing.T) {
	h, _ := newPair(t, lab.LinkOptions{})
	labtest.Must(t, errors.Join(h.Bridge("br0"), h.Bridge("br1")))
	xfab := func(args ...string) result { return runXfab(t, h.Namespace, asRoot, args...) }
	t.Cleanup(func() { xfab("down", "lab0", "br0", "br1") })
	xfab("up", "lab0", "br0", "lab0").says(t, exitDone, "lab0 is up: generic mode", "br0 is up: tc mode")
	xfab("up", "br0", "br1").says(t, exitDone, "br0 is up already", "br1 is up: tc mode")
	xfab("down", "lab0", "br1").says(t, exitDone, "xfab is off lab0", "xfab is off br1")
	xfab("down").complains(t, exitUsage, "(br0 is up)")
}

// Another's filter makes the agent use a filter too, as it always must before Linux 6.6.
func TestAKilledAgentLeavesNoTCProgram(t *testing.T) {
	h, peer := newPair(t, lab.LinkOptions{})
	tc := func(line string) string { return labtest.Run(t, h.Namespace, "tc", strings.Fields(line)...) }
	state := func() (s string) {
		_ = h.Do(func() error { // which fails without tcx
			iface, _ := net.InterfaceByName(lab.Interface)
			found, err := link.QueryPrograms(link.QueryOptions{Target: iface.Index, Attach: ebpf.AttachTCXIngress})
			if err == nil {
				s = fmt.Sprintln(len(found.Programs), "tcx programs")
			}
			return err
		})
		return s + tc("qdisc show dev lab0") + tc("filter show dev lab0 ingress")
	}
	pump := startPump(t, h, asMember, startEcho(t, peer, asRoot))
	for _, beside := range []bool{false, true} {
		if beside {
			tc("qdisc add dev lab0 clsact")
			labtest.Run(t, h.Namespace, "tc", "filter", "add", "dev", "lab0", "ingress", "bpf", "bytecode", "1,6 0 0 0")
		}
		before := state()
		job := startXfab(t, h.Namespace, asRoot, "up", lab.Interface, "--foreground", "--mode", "tc", "--group", memberGroup)
		if pump.await("ring"); state() == before {
			t.Fatalf("no program shows in %s", before)
		}
		labtest.Must(t, job.Signal(syscall.SIGKILL))
		pump.await("udp")
		for deadline := time.Now().Add(hangTimeout / 4); state() != before; time.Sleep(10 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("the interface had\n%s and now has\n%s", before, state())
			}
		}
	}
}

// The test gives the unit's command line what systemd would: its capabilities, and a socket to notify.
func TestUnitStartsWithItsCapabilitiesAndStopsCleanly(t *testing.T) {
	h, peer := newPair(t, lab.LinkOptions{})
	labtest.NeedTool(t, "setpriv")
	unit, err := os.ReadFile("../../packaging/xfab@.service")
	labtest.Must(t, err)
	setting := func(name string) string {
		_, rest, _ := strings.Cut(string(unit), "\n"+name+"=")
		value, _, _ := strings.Cut(rest, "\n")
		return value
	}
	capabilities := strings.NewReplacer("CAP_", ",+", " ", "").Replace(setting("CapabilityBoundingSet"))
	line := strings.NewReplacer("%I", lab.Interface, "--group xfab", "--group "+memberGroup, "$XFAB_FLAGS", "--xdp-group "+memberGroup).Replace(setting("ExecStart"))
	self, err := os.Executable()
	labtest.Must(t, err)

	var systemd net.PacketConn
	labtest.Must(t, h.Do(func() (err error) { systemd, err = net.ListenPacket("unixgram", "@notify"); return err }))
	defer systemd.Close()
	cmd := exec.Command("setpriv", append([]string{"--no-new-privs", "--bounding-set=-all" + strings.ToLower(capabilities), self}, strings.Fields(line)[1:]...)...)
	cmd.Env = xfabCommand().Env
	cmd.Env = append(cmd.Env, "NOTIFY_SOCKET=@notify")
	job := startCommand(t, h.Namespace, asRoot, cmd)
	labtest.Must(t, systemd.SetDeadline(time.Now().Add(hangTimeout)))
	said := make([]byte, 64)
	if n, _, err := systemd.ReadFrom(said); string(said[:n]) != "READY=1" {
		t.Fatalf("systemd heard %q, %v", said[:n], err)
	}
	startPump(t, h, asMember, startEcho(t, peer, asRoot)).await("xdp")

	labtest.Must(t, job.Signal(syscall.SIGTERM))
	if err := job.Wait(); err != nil || attachedProgram(t, h) != 0 {
		t.Errorf("after SIGTERM: %v, program %d", err, attachedProgram(t, h))
	}
}

func TestMetricsCountAgentAndEndpoints(t *testing.T) {
	h, peer := newPair(t, lab.LinkOptions{})
	upInBackground(t, h, "--metrics", "127.0.0.1:9640").says(t, exitDone, "http://127.0.0.1:9640/metrics")
	startPump(t, h, asRoot, startEcho(t, peer, asRoot)).await("xdp")

	text := scrape(t, h)
	for _, pattern := range []string{
		`xfab_agent_info{driver="veth",interface="lab0",mode="generic"} 1`,
		`xfab_agent_queues_held{interface="lab0"} 1`,
		`xfab_xdp_frames_total{interface="lab0",outcome="redirected"} [1-9]`,
		`xfab_endpoint_peers{.*} 1`,
		`xfab_endpoint_packets_total{.*direction="in",link="xdp".*} [1-9]`,
		`xfab_endpoint_packets_total{.*direction="out",link="shm".*} 0`,
		`# TYPE xfab_endpoint_retransmits_total counter`,
	} {
		if !regexp.MustCompile("(?m)^" + pattern).MatchString(text) {
			t.Errorf("no %s in\n%s", pattern, text)
		}
	}
}
