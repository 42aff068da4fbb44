//go:build !linux

package bench

import (
	"net"
	"syscall"
	"time"
)

// No endpoint opens on these systems, so nothing is measured.

// CPUTime is what all threads of the process have used.
func CPUTime() time.Duration { return 0 }

func tuneTCP(_, _ string, _ syscall.RawConn) error { return nil }
func congestionControl(*net.TCPConn) string        { return "" }
func tcpRetransmits(*net.TCPConn) uint64           { return 0 }

func preferHugePages([]byte) {}
