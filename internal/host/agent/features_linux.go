package agent

import (
	"encoding/binary"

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
	// Not netlink.GenlFamilyGet, which reads beyond the end of its own header.
	family := askGeneric(unix.GENL_ID_CTRL, unix.CTRL_CMD_GETFAMILY, nl.NewRtAttr(unix.CTRL_ATTR_FAMILY_NAME, nl.ZeroTerminated("netdev")), unix.CTRL_ATTR_FAMILY_ID)
	if len(family) != 2 {
		return Features{}
	}
	value := askGeneric(binary.NativeEndian.Uint16(family), netdevGet, nl.NewRtAttr(netdevIfindex, nl.Uint32Attr(uint32(ifindex))), netdevXDPFeatures)
	if len(value) != 8 {
		return Features{}
	}
	bits := binary.NativeEndian.Uint64(value)
	return Features{Known: true, Native: bits&featureRedirect != 0, ZeroCopy: bits&featureZeroCopy != 0}
}

// askGeneric returns one attribute of the reply to a generic netlink command, or nil.
func askGeneric(family uint16, command byte, argument *nl.RtAttr, wanted uint16) []byte {
	req := nl.NewNetlinkRequest(int(family), 0)
	req.AddRawData([]byte{command, 1, 0, 0}) // with its version and padding
	req.AddRawData(argument.Serialize())
	replies, err := req.Execute(unix.NETLINK_GENERIC, 0)
	if err != nil || len(replies) == 0 || len(replies[0]) < nl.SizeofGenlmsg {
		return nil
	}
	attrs, _ := nl.ParseRouteAttr(replies[0][nl.SizeofGenlmsg:]) // none, if they are malformed
	for _, a := range attrs {
		if a.Attr.Type == wanted {
			return a.Value
		}
	}
	return nil
}
