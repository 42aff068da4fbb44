package bench

import (
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// CPUTime is what all threads of the process have used.
func CPUTime() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &t) // Linux always has this clock
	return time.Duration(t.Nano())
}

// tuneTCP asks for cubic: where BBR is the default it halves TCP's speed on a
// fast, short link, which would flatter the fabric. A user without privileges
// may be refused; the result names what was used.
func tuneTCP(_, _ string, c syscall.RawConn) error {
	const giveUp = 30 * time.Second
	return c.Control(func(fd uintptr) {
		_ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "cubic")
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(giveUp.Milliseconds()))
	})
}

func congestionControl(conn *net.TCPConn) (name string) {
	onDescriptor(conn, func(fd int) { name, _ = unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION) })
	return name
}

func tcpRetransmits(conn *net.TCPConn) (n uint64) {
	onDescriptor(conn, func(fd int) {
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			n = uint64(info.Total_retrans)
		}
	})
	return n
}

// onDescriptor calls f unless conn is closed.
func onDescriptor(conn *net.TCPConn, f func(fd int)) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { f(int(fd)) })
	}
}

func preferHugePages(buf []byte) { _ = unix.Madvise(buf, unix.MADV_HUGEPAGE) } // only tunes
