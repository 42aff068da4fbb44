//go:build ofi && linux && cgo

package ofi

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/internal/mono"
)

// address is a peer's entry in the address vector. Links to one peer share it.
type address struct {
	name   string
	fabric fabricAddr
	links  int
	posted int // operations that the provider has not completed

	reclaimAt mono.Time // once it is in device.removed
}

// resolve enters the peer that sent g. Nothing is posted to a link before that.
func (l *link) resolve(conn bootstrapConn, g *greeting) error {
	d, name := l.d, g.name
	var err error
	if d.profile.overIP {
		if name, err = socketAddress(d.provider.name, name, conn.remote().Addr()); err != nil {
			return err
		}
	}
	if len(name) != len(d.provider.name) {
		return errors.New("it has another format")
	}
	a := d.addresses[string(name)]
	if a == nil {
		a = &address{name: string(name)}
		if a.fabric, err = d.provider.insert(name); err != nil {
			return err
		}
		d.addresses[a.name] = a
	}
	a.links++
	l.heard = d.now
	l.peer, l.peerID, l.conn, l.rings = a, g.id, conn, g.flags&flagDoorbell != 0
	return nil
}

// forget removes an address that no link uses. Removing it is how rxm and efa are
// made to end its operations; any other provider has to do that first.
func (d *device) forget(a *address) {
	if a.links > 0 || a.posted > 0 && !d.layered && !d.profile.efa || d.addresses[a.name] != a {
		return
	}
	delete(d.addresses, a.name)
	if err := d.provider.remove(a.fabric); err != nil {
		d.drop("address_not_removed")
	} else if d.profile.efa && a.posted > 0 {
		a.reclaimAt = d.now.Add(d.cfg.PeerTimeout)
		d.removed = append(d.removed, a)
	}
}

// reclaim frees the slots that efa dropped, without a completion, as their address
// was removed. It waits for the device to be done with any that it was sending, and
// is called with the completion queue empty, so that none is named there.
func (d *device) reclaim() {
	for len(d.removed) > 0 && d.now >= d.removed[0].reclaimAt {
		for _, s := range d.slots.byContext {
			if s.posted && s.peer == d.removed[0] {
				d.takeBack(s)
			}
		}
		d.removed[0], d.removed = nil, d.removed[1:]
	}
}

// socketAddress returns a sockaddr of the family of ours, with the port of
// theirs and the IP address at which the bootstrap found them. So a provider
// that is bound to every address takes the way that the route gives.
func socketAddress(ours, theirs []byte, ip netip.Addr) ([]byte, error) {
	if len(theirs) < 4 || len(ours) < unix.SizeofSockaddrInet4 {
		return nil, errors.New("it is no IP address")
	}
	name := make([]byte, len(ours))
	copy(name, ours[:2])
	copy(name[2:4], theirs[2:])
	switch family := binary.NativeEndian.Uint16(ours); {
	case family == unix.AF_INET && ip.Is4():
		copy(name[4:], ip.AsSlice())
	case family == unix.AF_INET6 && len(name) >= unix.SizeofSockaddrInet6:
		mapped := ip.As16()
		copy(name[8:], mapped[:])
		if zone, err := net.InterfaceByName(ip.Zone()); err == nil {
			binary.NativeEndian.PutUint32(name[24:], uint32(zone.Index))
		}
	default:
		return nil, errors.New("it is IPv6 and this endpoint is bound to IPv4")
	}
	return name, nil
}

// locate decides what peers are to dial, and where a provider that runs over IP listens.
func (d *device) locate(listening netip.AddrPort) (err error) {
	ip, iface := listening.Addr(), ""
	if d.profile.overIP {
		d.bound, iface = ip, d.cfg.Device
	}
	if ip.IsUnspecified() {
		if ip, err = netio.Dialable(iface, ip.Is4()); err != nil {
			return err
		}
	}
	if iface != "" {
		if interfaceOf(ip) != iface {
			return transport.Faultf(transport.ErrInvalid, "there is no interface %q with an address to listen on", iface).Try("ip address lists them")
		}
		d.bound = ip
	}
	d.addr = netip.AddrPortFrom(ip, listening.Port())
	return nil
}

// deviceOf names the device of a link whose bootstrap connection is conn. It needs no lock.
func (d *device) deviceOf(conn bootstrapConn) string {
	if !d.profile.overIP {
		return d.provider.device
	}
	return interfaceOf(unmap(conn.LocalAddr().(*net.TCPAddr).AddrPort()).Addr())
}

// interfaceOf names the interface that has the address, if one does.
func interfaceOf(ip netip.Addr) string {
	ifaces, _ := net.Interfaces()
	for _, iface := range ifaces {
		addrs, _ := iface.Addrs() // one that has just gone has none
		for _, addr := range addrs {
			if prefix, ok := addr.(*net.IPNet); ok && prefix.IP.Equal(ip.AsSlice()) {
				return iface.Name
			}
		}
	}
	return ""
}
