package agent

import (
	"encoding/binary"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// From linux/netdev.h.
const (
	netdevGet         = 1
	netdevIfindex     = 1
	netdevXDPFeatures = 3

	featureRedirect = 1 << 1
	featureZeroCopy = 1 << 3
)

// Features is what a driver says that it can do. Before Linux 6.3 nothing is Known.
type Features struct {
	Known bool
	// Native is whether it can redirect from its own XDP hook.
	Native   bool
	ZeroCopy bool
}

func featuresOf(ifindex int) Features {
	family, err := netlink.GenlFamilyGet("netdev")
	if err != nil {
		return Features{}
	}
	req := nl.NewNetlinkRequest(int(family.ID), 0)
	req.AddRawData([]byte{netdevGet, 1, 0, 0}) // the command, its version and padding
	req.AddRawData(nl.NewRtAttr(netdevIfindex, nl.Uint32Attr(uint32(ifindex))).Serialize())
	replies, err := req.Execute(unix.NETLINK_GENERIC, 0)
	if err != nil || len(replies) == 0 || len(replies[0]) < nl.SizeofGenlmsg {
		return Features{}
	}
	attrs, _ := nl.ParseRouteAttr(replies[0][nl.SizeofGenlmsg:]) // none, if they are malformed
	for _, a := range attrs {
		if a.Attr.Type == netdevXDPFeatures && len(a.Value) == 8 {
			bits := binary.NativeEndian.Uint64(a.Value)
			return Features{Known: true, Native: bits&featureRedirect != 0, ZeroCopy: bits&featureZeroCopy != 0}
		}
	}
	return Features{}
}
