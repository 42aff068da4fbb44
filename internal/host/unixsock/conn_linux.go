package unixsock

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"

	"golang.org/x/sys/unix"
)

const (
	// MaxMessage is the longest message, as JSON.
	MaxMessage = 128 << 10
	// maxFiles is the most descriptors that one message carries.
	maxFiles = 4
)

// Conn carries JSON messages, each with any descriptors.
type Conn struct {
	*net.UnixConn
	// Peer is who listened or dialed at the other end, on the kernel's word.
	Peer unix.Ucred
}

func newConn(c *net.UnixConn) (*Conn, error) {
	conn := &Conn{UnixConn: c}
	err := conn.control(func(fd int) error {
		peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil {
			conn.Peer = *peer
		}
		return err
	})
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return conn, nil
}

func (c *Conn) control(f func(fd int) error) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	var inner error
	err = raw.Control(func(fd uintptr) { inner = f(int(fd)) })
	return errors.Join(err, inner)
}

// Send sends a message, and copies of the descriptors.
func (c *Conn) Send(message any, fds ...int) error {
	data, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if len(data) > MaxMessage {
		return fmt.Errorf("a message of %d bytes is over the limit of %d", len(data), MaxMessage)
	}
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_, _, err = c.WriteMsgUnix(data, rights, nil)
	return err
}

// Receive reads a message and returns its descriptors, which the caller must close.
func (c *Conn) Receive(message any) ([]int, error) {
	data, control := make([]byte, MaxMessage), make([]byte, unix.CmsgSpace(4*maxFiles))
	n, controlLen, flags, _, err := c.ReadMsgUnix(data, control)
	fds := parseRights(control[:max(controlLen, 0)])
	switch {
	case err != nil:
	case n == 0:
		err = io.EOF
	case flags&unix.MSG_CTRUNC != 0:
		err = errors.New("descriptors were lost: too many were sent, or too many files are open (ulimit -n)")
	default:
		err = json.Unmarshal(data[:n], message)
	}
	if err != nil {
		CloseAll(fds)
		return nil, err
	}
	return fds, nil
}

// ReceivePlain is Receive for a message that should have no descriptors.
func (c *Conn) ReceivePlain(message any) error {
	fds, err := c.Receive(message)
	CloseAll(fds)
	return err
}

func parseRights(control []byte) []int {
	var fds []int
	messages, _ := unix.ParseSocketControlMessage(control) // the kernel wrote it
	for _, m := range messages {
		more, _ := unix.ParseUnixRights(&m) // other kinds hold no descriptors
		fds = append(fds, more...)
	}
	return fds
}

// CloseAll closes descriptors from Receive.
func CloseAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd) // nothing was written to them
	}
}
