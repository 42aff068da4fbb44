package bpf

import (
	"errors"
	"io"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Attach runs the program on an interface, in its driver or else in the
// kernel's generic code, until the result is closed or the process ends. It
// never replaces another program. An error wraps the errno, and holds the
// kernel's or driver's own words where they gave any.
func (p *Program) Attach(ifindex int, inDriver bool) (io.Closer, error) {
	mode := link.XDPGenericMode
	if inDriver {
		mode = link.XDPDriverMode
	}
	l, err := link.AttachXDP(link.XDPOptions{Program: p.objects.Xfab, Interface: ifindex, Flags: mode})
	if err == nil {
		return attached{l}, nil
	}
	var errno unix.Errno
	if !errors.As(err, &errno) {
		return nil, err
	}
	if errno == unix.EBUSY || errno == unix.EEXIST {
		return nil, errno
	}
	// The bpf system call has no room for words. Netlink has, so ask again there.
	fd := p.objects.Xfab.FD()
	if explained := replaceByNetlink(ifindex, uint32(mode), -1, fd); explained != nil {
		return nil, explained
	}
	// It worked this time, but would outlive the process.
	return nil, errors.Join(errno, replaceByNetlink(ifindex, uint32(mode), fd, -1))
}

type attached struct{ link link.Link }

// Close detaches first, because a child between fork and exec shares the descriptor.
func (a attached) Close() error { return errors.Join(a.link.Detach(), a.link.Close()) }

// replaceByNetlink swaps one program for another; -1 is none.
func replaceByNetlink(ifindex int, mode uint32, from, to int) error {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer socket.Close()
	_ = socket.SetExtAck(true) // without it, the error is only shorter

	info := nl.NewIfInfomsg(unix.AF_UNSPEC)
	info.Index = int32(ifindex)
	xdp := nl.NewRtAttr(unix.IFLA_XDP|unix.NLA_F_NESTED, nil)
	xdp.AddRtAttr(unix.IFLA_XDP_FD, nl.Uint32Attr(uint32(to)))
	xdp.AddRtAttr(unix.IFLA_XDP_EXPECTED_FD, nl.Uint32Attr(uint32(from)))
	xdp.AddRtAttr(unix.IFLA_XDP_FLAGS, nl.Uint32Attr(mode|unix.XDP_FLAGS_REPLACE))
	req := nl.NewNetlinkRequest(unix.RTM_SETLINK, unix.NLM_F_ACK)
	req.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: socket}}
	req.AddData(info)
	req.AddData(xdp)
	_, err = req.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

// NameOf returns the name of the loaded program with that id, or nothing if it
// is gone or the caller lacks CAP_SYS_ADMIN.
func NameOf(id uint32) string {
	program, err := ebpf.NewProgramFromID(ebpf.ProgramID(id))
	if err != nil {
		return ""
	}
	defer program.Close()
	info, err := program.Info()
	if err != nil {
		return ""
	}
	return info.Name
}
