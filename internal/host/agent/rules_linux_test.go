package agent

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func (s site) run(command string) {
	s.Helper()
	words := strings.Fields(command)
	labtest.Run(s, s.host.Namespace, words[0], words[1:]...)
}

// reclaim waits for the lease to be revoked, and returns the next.
func (s site) reclaim(l *Lease, req Request) *Lease {
	s.Helper()
	s.await("the lease is revoked", l.Gone())
	must(s, l.Err())
	must(s, l.Close())
	s.eventually("a new claim succeeds", func() bool {
		l, _ = s.tryClaim(req)
		return l != nil
	})
	return l
}

func (s site) wantForbidden(l *Lease, local, remote string, wantSend, wantReceive error) {
	s.Helper()
	send, receive := l.Forbids(netip.MustParseAddrPort(local), netip.MustParseAddrPort(remote))
	if !errors.Is(send, wantSend) || !errors.Is(receive, wantReceive) {
		s.Errorf("%s to %s: sending gives %v and receiving %v, want %v and %v", local, remote, send, receive, wantSend, wantReceive)
	}
}

func TestIPsecPolicyRevokesAndForbidsItsFlows(t *testing.T) {
	const here, there, here6, there6 = "10.1.0.1:7640", "10.2.0.1:9", "[fd01::1]:7640", "[fd02::1]:9"
	const esp = " tmpl proto esp mode transport"
	for _, c := range []struct{ policy, local, covered, spared string }{
		{"add src 10.1.0.0/16 dst 10.2.0.0/16 dir out" + esp, here, there, "10.3.0.1:9"},
		{"add src 10.2.0.0/16 dst 10.1.0.0/16 dir in" + esp, here, "[::ffff:10.2.0.1]:9", "10.1.0.2:9"},
		{"add src ::/0 dst fd02::/16 dir out action block", here6, there6, "[fd03::1]:9"},
		{"add src 0.0.0.0/0 dst 0.0.0.0/0 proto udp sport 9 dport 7640 dir in action block", here, there, "10.2.0.1:10"},
		{"add dst 10.2.0.1 dir out ptype sub action block", here, there, "10.2.0.2:9"},
		{"add dst 10.2.0.1 dir out mark 7 if_id 3" + esp, here, there, "10.2.0.2:9"},
		{"setdefault in block", here, there, ""},
		{"setdefault out block", here6, there6, ""},
	} {
		t.Run(c.policy, func(t *testing.T) {
			s := newSite(t, lab.LinkOptions{})
			s.start(Config{})
			req := Request{Socket: s.bind("[::]:7640")}
			l := s.claim(req)
			s.wantForbidden(l, c.local, c.covered, nil, nil)
			s.run("ip xfrm policy " + c.policy)
			l = s.reclaim(l, req)
			s.wantForbidden(l, c.local, c.covered, ErrIPsec, ErrIPsec)
			if c.spared == "" {
				s.run("ip xfrm policy setdefault in accept out accept")
			} else {
				s.wantForbidden(l, c.local, c.spared, nil, nil)
				s.run("ip xfrm policy flush ptype main")
				s.run("ip xfrm policy flush ptype sub")
			}
			s.wantForbidden(s.reclaim(l, req), c.local, c.covered, nil, nil)
		})
	}
}

func TestUnrelatedChangesRevokeNothing(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	const tunnel = " dst 10.2.0.0/16 dir out tmpl proto esp mode transport reqid "
	s.run("ip xfrm policy add" + tunnel + "1")
	a := s.start(Config{})
	s.claim(Request{Socket: s.bind(netip.AddrPortFrom(s.host.IPv4, 7640).String())})
	for _, command := range []string{
		"ip xfrm policy update" + tunnel + "2",
		"ip xfrm policy add dst 10.3.0.0/16 proto tcp dir out action block",
		"ip xfrm policy add dst 10.3.0.0/16 proto udp sport 7641 dir out action block",
		"ip xfrm policy add src 192.168.9.0/24 dir out action block",
		"ip xfrm policy add dst fd02::/16 dir out action block",
		"ip xfrm policy add dst 10.4.0.0/16 dir fwd action block",
		"ip xfrm policy add dst 10.5.0.0/16 dir out action allow",
		"tc qdisc add dev lab0 clsact",
		"tc qdisc add dev lab0 root pfifo",
		"tc qdisc add dev lo root tbf rate 1mbit burst 10k limit 10k",
	} {
		s.run(command)
		must(t, s.host.Do(a.refresh))
		a.mu.Lock()
		kept := len(a.leases)
		a.mu.Unlock()
		if kept != 1 {
			t.Fatalf("%q revoked the lease", command)
		}
	}
}

func TestTooManyPoliciesForbidEveryFlow(t *testing.T) {
	var r rules
	for i := range maxSelectors + 1 {
		r.Policies = append(r.Policies, selector{Local: netip.MustParsePrefix("::/0"), Remote: netip.MustParsePrefix(fmt.Sprintf("fd00:%x::/32", i))})
	}
	local := netip.MustParseAddrPort("[::]:7640")
	l := Lease{rules: r.forPort(bpf.Binding{Addr: local})}
	send, receive := l.Forbids(local, netip.MustParseAddrPort("[fd01::1]:9"))
	wantError(t, send, ErrIPsec, "over 512")
	wantError(t, receive, ErrIPsec, "over 512")
}

func TestTrafficControlRevokesAndForbids(t *testing.T) {
	const filter = " protocol ip u32 match u32 0 0 flowid 1:1"
	for _, c := range []struct {
		commands []string
		receive  error
	}{
		{[]string{"qdisc add dev lab0 root tbf rate 1mbit burst 10k limit 10k"}, nil},
		{[]string{"qdisc add dev lab0 root handle 1: mq", "qdisc add dev lab0 parent 1:2 htb"}, nil},
		{[]string{"qdisc add dev lab0 clsact", "filter add dev lab0 egress" + filter}, nil},
		{[]string{"qdisc add dev lab0 clsact", "filter add dev lab0 ingress" + filter}, ErrTrafficControl},
		{[]string{"qdisc add dev lab0 ingress", "filter add dev lab0 ingress" + filter}, ErrTrafficControl},
	} {
		t.Run(strings.Join(c.commands, ";"), func(t *testing.T) {
			s := newSite(t, lab.LinkOptions{Queues: 2})
			s.start(Config{})
			req := Request{Socket: s.bind("[::]:7640"), Queues: 1}
			l := s.claim(req)
			for _, command := range c.commands {
				s.run("tc " + command)
			}
			s.wantForbidden(s.reclaim(l, req), "10.1.0.1:7640", "10.2.0.1:9", ErrTrafficControl, c.receive)
		})
	}
}

func TestTCXProgramRevokesAndForbids(t *testing.T) {
	if !KernelAtLeast(6, 6) {
		t.Skip("tcx came with Linux 6.6")
	}
	for hook, receive := range map[ebpf.AttachType]error{ebpf.AttachTCXEgress: nil, ebpf.AttachTCXIngress: ErrTrafficControl} {
		t.Run(fmt.Sprint(hook), func(t *testing.T) {
			s := newSite(t, lab.LinkOptions{})
			s.start(Config{})
			req := Request{Socket: s.bind("[::]:7640")}
			l := s.claim(req)
			program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
				Type: ebpf.SchedCLS, License: "MIT", Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 0), asm.Return()},
			})
			must(t, err)
			defer program.Close()
			foreign, err := inHost(s, func() (link.Link, error) {
				return link.AttachTCX(link.TCXOptions{Program: program, Interface: s.ifindex, Attach: hook})
			})
			must(t, err)
			defer foreign.Close()
			l = s.reclaim(l, req)
			s.wantForbidden(l, "10.1.0.1:7640", "10.2.0.1:9", ErrTrafficControl, receive)
			must(t, foreign.Detach())
			s.wantForbidden(s.reclaim(l, req), "10.1.0.1:7640", "10.2.0.1:9", nil, nil)
		})
	}
}
