package agent

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/host/netmon"
)

// From linux/xfrm.h.
const (
	xfrmGetDefault   = 0x28
	xfrmDefaultBlock = 1
)

// selector is the UDP flows of an IPsec policy, as this host sees them. Marks,
// interfaces and priorities can only narrow a policy, so they are left out.
type selector struct {
	Local, Remote         netip.Prefix
	LocalPort, RemotePort portMatch
}

type portMatch struct{ Port, Mask uint16 }

func (m portMatch) has(port uint16) bool { return (port^m.Port)&m.Mask == 0 }

func (m portMatch) compare(other portMatch) int {
	return cmp.Or(cmp.Compare(m.Port, other.Port), cmp.Compare(m.Mask, other.Mask))
}

func (s selector) compare(other selector) int {
	return cmp.Or(s.Local.Compare(other.Local), s.Remote.Compare(other.Remote), s.LocalPort.compare(other.LocalPort), s.RemotePort.compare(other.RemotePort))
}

func (s selector) covers(local, remote netip.AddrPort) bool {
	return s.LocalPort.has(local.Port()) && s.RemotePort.has(remote.Port()) && mayHold(s.Local, local.Addr()) && mayHold(s.Remote, remote.Addr())
}

func (s selector) mayCover(b bpf.Binding) bool {
	return s.LocalPort.has(b.Addr.Port()) && mayHold(s.Local, b.Addr.Addr())
}

// mayHold takes an address that is not given for any.
func mayHold(p netip.Prefix, addr netip.Addr) bool {
	addr = addr.Unmap().WithZone("")
	return !addr.IsValid() || addr.IsUnspecified() || p.Contains(addr)
}

// ipsec reads and watches the IPsec policies of a network namespace.
type ipsec struct {
	monitor *netmon.Monitor // nil until it could be opened
	absent  bool            // the kernel was built without IPsec
}

// read returns the policies of the calling thread's namespace, or why they cover every flow.
func (x *ipsec) read() (policies []selector, all string, err error) {
	if x.monitor == nil && !x.absent {
		x.monitor, err = netmon.Open(unix.NETLINK_XFRM, nl.XFRMNLGRP_POLICY, nl.XFRMNLGRP_EXPIRE)
		x.absent = errors.Is(err, unix.EPROTONOSUPPORT) && kernelLacksXfrm()
	}
	if x.absent {
		return nil, "", nil
	}
	var blocks bool
	if err == nil {
		blocks, err = blocksByDefault()
	}
	if err == nil {
		policies, err = consistently(listPolicies)
	}
	switch {
	case errors.Is(err, unix.EPROTONOSUPPORT):
		return nil, "the agent cannot read the IPsec policies, which AF_XDP would skip: run 'sudo modprobe xfrm_user'", err
	case err != nil:
		return nil, fmt.Sprintf("the agent cannot read the IPsec policies, which AF_XDP would skip: %v", explain(err)), err
	case blocks:
		return nil, "the default IPsec policy is to block, and AF_XDP would skip it: see 'ip xfrm policy getdefault'", nil
	}
	return policies, "", nil
}

// kernelLacksXfrm tells a kernel without IPsec from one that only lacks its netlink interface.
func kernelLacksXfrm() bool {
	_, anyErr := os.Stat("/proc/sys/net/core/somaxconn")
	_, xfrmErr := os.Stat("/proc/sys/net/core/xfrm_acq_expires")
	return anyErr == nil && errors.Is(xfrmErr, os.ErrNotExist)
}

func blocksByDefault() (bool, error) {
	req := nl.NewNetlinkRequest(xfrmGetDefault, 0)
	req.AddRawData(make([]byte, 4))
	answers, err := req.Execute(unix.NETLINK_XFRM, xfrmGetDefault)
	if err != nil {
		return false, err
	}
	if len(answers) != 1 || len(answers[0]) < 3 {
		return false, unix.EBADMSG
	}
	in, out := answers[0][0], answers[0][2]
	return in == xfrmDefaultBlock || out == xfrmDefaultBlock, nil
}

// listPolicies lists main and sub-policies. The library's own list drops the port masks.
func listPolicies() ([]selector, error) {
	messages, err := nl.NewNetlinkRequest(nl.XFRM_MSG_GETPOLICY, unix.NLM_F_DUMP).Execute(unix.NETLINK_XFRM, nl.XFRM_MSG_NEWPOLICY)
	if err != nil {
		return nil, err
	}
	var all []selector
	for _, m := range messages {
		if len(m) < nl.SizeofXfrmUserpolicyInfo {
			return nil, unix.EBADMSG
		}
		p := nl.DeserializeXfrmUserpolicyInfo(m)
		attributes, err := nl.ParseRouteAttrAsMap(m[nl.SizeofXfrmUserpolicyInfo:])
		if err != nil {
			return nil, err
		}
		_, transforms := attributes[nl.XFRMA_TMPL]
		// The other directions are those of forwarded packets, and of single sockets.
		dir := netlink.Dir(p.Dir)
		if dir != netlink.XFRM_DIR_IN && dir != netlink.XFRM_DIR_OUT ||
			p.Sel.Proto != 0 && p.Sel.Proto != unix.IPPROTO_UDP ||
			netlink.PolicyAction(p.Action) == netlink.XFRM_POLICY_ALLOW && !transforms {
			continue
		}
		all = append(all, selectorOf(&p.Sel, dir))
	}
	slices.SortFunc(all, selector.compare)
	return slices.Compact(all), nil
}

func selectorOf(sel *nl.XfrmSelector, dir netlink.Dir) selector {
	prefix := func(addr nl.XfrmAddress, bits uint8) netip.Prefix {
		if sel.Family == unix.AF_INET {
			return netip.PrefixFrom(netip.AddrFrom4([4]byte(addr[:4])), int(bits)).Masked()
		}
		return netip.PrefixFrom(netip.AddrFrom16(addr), int(bits)).Masked()
	}
	s := selector{
		Local: prefix(sel.Saddr, sel.PrefixlenS), LocalPort: portMatch{nl.Swap16(sel.Sport), nl.Swap16(sel.SportMask)},
		Remote: prefix(sel.Daddr, sel.PrefixlenD), RemotePort: portMatch{nl.Swap16(sel.Dport), nl.Swap16(sel.DportMask)},
	}
	if dir == netlink.XFRM_DIR_IN {
		return selector{Local: s.Remote, LocalPort: s.RemotePort, Remote: s.Local, RemotePort: s.LocalPort}
	}
	return s
}
