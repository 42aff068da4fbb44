package netmon

import (
	"fmt"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestChangesAreToldThroughAnOverflowAndThenNoMore(t *testing.T) {
	h := labtest.Pair(t, lab.LinkOptions{}).Hosts[0]
	var m *Monitor
	labtest.Must(t, h.Do(func() (err error) {
		m, err = Open(unix.NETLINK_ROUTE, unix.RTNLGRP_IPV4_IFADDR)
		return err
	}))
	defer m.Close()
	raw, err := m.socket.SyscallConn()
	labtest.Must(t, err)
	labtest.Must(t, raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, 1) }))
	labtest.Must(t, err)
	link, err := h.Netlink.LinkByName(lab.Interface)
	labtest.Must(t, err)

	for round, changes := range []int{1, 200, 1} {
		for i := range changes {
			addr, err := netlink.ParseAddr(fmt.Sprintf("192.168.%d.%d/32", round, i+1))
			labtest.Must(t, err)
			labtest.Must(t, h.Netlink.AddrAdd(link, addr))
		}
		select {
		case <-m.C:
		case <-time.After(30 * time.Second):
			t.Fatalf("%d changes were not told", changes)
		}
		for more, quiet := 0, false; !quiet; more++ {
			select {
			case <-m.C:
			case <-time.After(2 * maxPause):
				quiet = true
			}
			if more > 2 {
				t.Fatalf("signals go on after %d changes", changes)
			}
		}
	}
}
