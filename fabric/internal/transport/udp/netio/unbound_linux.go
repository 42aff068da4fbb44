package netio

import (
	"encoding/binary"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Unbound asks sock_diag. A lookup would miss sockets that are bound to a device,
// so it is a dump, which the kernel filters by port.
func (p *port) Unbound(port uint16) bool {
	if p.monitor.sockets == nil {
		return false
	}
	for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
		query := [56]byte{family, unix.IPPROTO_UDP, 0, 0, 0xff, 0xff, 0xff, 0xff} // inet_diag_req_v2, for every state
		binary.BigEndian.PutUint16(query[8:], port)
		req := nl.NetlinkRequest{
			NlMsghdr: unix.NlMsghdr{Type: nl.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST | unix.NLM_F_DUMP},
			RawData:  query[:],
			Sockets:  map[int]*nl.SocketHandle{unix.NETLINK_SOCK_DIAG: {Socket: p.monitor.sockets}},
		}
		if found, err := req.Execute(unix.NETLINK_SOCK_DIAG, nl.SOCK_DIAG_BY_FAMILY); err != nil || len(found) > 0 {
			return false
		}
	}
	return true
}
