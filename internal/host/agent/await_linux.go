package agent

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/xfab-io/xfab/internal/host/unixsock"
)

// send sends a request once the agent has shown that it runs, and speaks our version.
func send(conn *unixsock.Conn, ifindex int, req request, fds ...int) error {
	if err := conn.Send(request{Version: protocolVersion, Op: opHello}); err != nil {
		return err
	}
	r, err := awaitPlain(conn, helloTimeout)
	if err != nil && r.Error == "" {
		return err
	}
	// Version 1 refuses a hello.
	if version := cmp.Or(r.Version, 1); version != protocolVersion {
		return versionMismatch(interfaceName(ifindex), version, protocolVersion)
	}
	req.Version = protocolVersion
	return conn.Send(req, fds...)
}

// await returns the agent's next reply with its descriptors, or with its refusal.
func await(conn *unixsock.Conn, timeout time.Duration) (r reply, fds []int, err error) {
	whileRunning(conn, timeout, func(slice time.Duration) bool {
		_ = conn.SetReadDeadline(time.Now().Add(slice)) // if it is closed, Receive says so
		fds, err = conn.Receive(&r)
		return !errors.Is(err, os.ErrDeadlineExceeded)
	})
	return r, fds, cmp.Or(err, r.err())
}

func awaitPlain(conn *unixsock.Conn, timeout time.Duration) (reply, error) {
	r, fds, err := await(conn, timeout)
	unixsock.CloseAll(fds)
	return r, err
}

// whileRunning calls wait with slices of the timeout until it succeeds, or the
// agent is stopped. Time in which this process does not run counts as one slice.
func whileRunning(conn *unixsock.Conn, timeout time.Duration, wait func(slice time.Duration) bool) {
	const slice = 50 * time.Millisecond
	for range timeout / slice {
		if wait(slice) || stopped(conn.Peer.Pid) {
			return
		}
	}
}

// stopped is whether a signal has stopped the process, if /proc shows it.
func stopped(pid int32) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	return bytes.Contains(status, []byte("\nState:\tT"))
}

func notAnswering(conn *unixsock.Conn, who string) error {
	pid := conn.Peer.Pid
	if stopped(pid) {
		return refuse(ErrNotAnswering, "%s, process %d, is stopped: resume it (kill -CONT %d) or kill it", who, pid, pid)
	}
	return refuse(ErrNotAnswering, "%s, process %d, does not answer: resume it if it is paused, or kill it", who, pid)
}
