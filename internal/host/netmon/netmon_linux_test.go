package netmon

import (
	"errors"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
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

// Traffic that a new policy covers passes in clear until the agent is told.
func TestIPsecPoliciesAreToldWithoutPause(t *testing.T) {
	h := labtest.Pair(t, lab.LinkOptions{}).Hosts[0]
	labtest.Must(t, h.Do(func() error {
		m, err := Open(unix.NETLINK_XFRM, nl.XFRMNLGRP_POLICY)
		if err != nil {
			return err
		}
		defer m.Close()
		const burst = 4
		_, to, _ := net.ParseCIDR("10.9.0.0/24")
		for round := range 20 { // a busy machine may delay some
			start := time.Now()
			for i := range burst {
				if err := netlink.XfrmPolicyAdd(&netlink.XfrmPolicy{Src: to, Dst: to, DstPort: 1 + round*burst + i}); err != nil {
					return err
				}
				<-m.C
			}
			if time.Since(start) < minPause {
				return nil
			}
		}
		return errors.New("every burst of policies was told with a pause")
	}))
}
