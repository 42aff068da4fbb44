package agent

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/host/netmon"
)

// From linux/netfilter/nf_tables.h.
const (
	nftaHookDevs     = 4
	nftaDevicePrefix = 2
)

// nftables watches the chains on an interface's egress hook. That hook runs after the
// kernel has copied a keepalive, so a lease cannot show what it does. Every other
// hook, ingress too, comes before the copy or before the answer's arrival.
type nftables struct{ monitor *netmon.Monitor }

// changes is nil on a kernel without netfilter.
func (n *nftables) changes() <-chan struct{} {
	if n.monitor == nil {
		return nil
	}
	return n.monitor.C
}

// read looks for such a chain in the calling thread's namespace.
func (n *nftables) read(name string) (t trafficControl, err error) {
	if n.monitor == nil {
		n.monitor, err = netmon.Open(unix.NETLINK_NETFILTER, unix.NFNLGRP_NFTABLES)
	}
	var chains [][]byte
	if err == nil {
		chains, err = consistently(func() ([][]byte, error) {
			req := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETCHAIN, unix.NLM_F_DUMP)
			req.AddData(&nl.Nfgenmsg{NfgenFamily: unix.NFPROTO_NETDEV})
			return req.Execute(unix.NETLINK_NETFILTER, 0)
		})
	}
	switch {
	case errors.Is(err, unix.EPROTONOSUPPORT), errors.Is(err, unix.EINVAL): // the kernel has no nftables
	case err != nil:
		return t, fmt.Errorf("list the nftables chains of %s: %w", name, err)
	case slices.ContainsFunc(chains, func(chain []byte) bool { return hooksEgress(chain, name) }):
		t.Egress = fmt.Sprintf("%s has an nftables egress chain, which AF_XDP would skip: see 'nft list ruleset netdev', and remove it if it is not needed", name)
	}
	return t, nil
}

func hooksEgress(chain []byte, name string) bool {
	value := func(attributes []byte, kind uint16) []byte {
		all, _ := nl.ParseRouteAttr(attributes) // the kernel's are well formed
		for _, a := range all {
			if a.Attr.Type&nl.NLA_TYPE_MASK == kind {
				return a.Value
			}
		}
		return nil
	}
	hook := value(chain[nl.SizeofNfgenmsg:], unix.NFTA_CHAIN_HOOK)
	if number := value(hook, unix.NFTA_HOOK_HOOKNUM); len(number) != 4 || binary.BigEndian.Uint32(number) != unix.NF_NETDEV_EGRESS {
		return false
	}
	devices, _ := nl.ParseRouteAttr(value(hook, nftaHookDevs))
	return slices.ContainsFunc(devices, func(d syscall.NetlinkRouteAttr) bool {
		given := unix.ByteSliceToString(d.Value)
		return given == name || d.Attr.Type == nftaDevicePrefix && strings.HasPrefix(name, given)
	})
}
