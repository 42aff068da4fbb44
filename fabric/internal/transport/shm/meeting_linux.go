package shm

import (
	"crypto/subtle"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// socketPrefix starts the name of a socket in a shared directory.
const socketPrefix = "xfab-"

// meeting is the dialer's socket for one move. Anyone who sees its name can write to
// it, but only the peer knows the token. The zero meeting is closed.
type meeting struct {
	socket  int
	address string
}

func datagramSocket() (int, error) {
	return unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
}

func (m *meeting) bind(address string) (err error) {
	if m.socket, err = datagramSocket(); err != nil {
		return err
	}
	if !withinShare(m.socket, 3) {
		closeFile(&m.socket)
		return unix.EMFILE
	}
	m.address = address
	if err = unix.Bind(m.socket, &unix.SockaddrUnix{Name: address}); err != nil || address[0] == '@' {
		return err
	}
	// The peer may be another user, who could also put a link in the socket's place.
	path, err := unix.Open(address, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer closeFile(&path)
	var file unix.Stat_t
	if unix.Fstat(path, &file) != nil || file.Mode&unix.S_IFMT != unix.S_IFSOCK || file.Nlink != 1 {
		return unix.ENOTSOCK
	}
	return unix.Chmod(fmt.Sprintf("/proc/self/fd/%d", path), 0o666)
}

// post sends a token and descriptors to a meeting.
func post(address string, token []byte, fds ...int) error {
	socket, err := datagramSocket()
	if err != nil {
		return err
	}
	defer closeFile(&socket)
	return send(socket, &unix.SockaddrUnix{Name: address}, token, fds...)
}

// collect returns the two descriptors that came with the token.
func (m *meeting) collect(token []byte) ([]int, error) {
	const maxStrangers = 64
	var message [tokenSize + 1]byte
	for range maxStrangers {
		n, fds, err := receive(m.socket, message[:])
		ours := subtle.ConstantTimeCompare(message[:n], token) == 1
		if ours && len(fds) == 2 {
			return fds, nil
		}
		if discard(fds); err != nil && (ours || !errors.Is(err, unix.EMFILE)) {
			return nil, err
		}
	}
	return nil, unix.EBADMSG
}

func (m *meeting) close() {
	if m.address == "" {
		return
	}
	if m.address[0] != '@' {
		_ = unix.Unlink(m.address) // sweep takes what is left
	}
	closeFile(&m.socket)
	m.address = ""
}

// sweep removes the sockets of dialers that were killed in the middle of a move.
func sweep(directory string) {
	socket, err := datagramSocket()
	if err != nil {
		return
	}
	defer closeFile(&socket)
	entries, _ := os.ReadDir(directory) // a move will say what is wrong with it
	for _, e := range entries {
		path := filepath.Join(directory, e.Name())
		if name, ok := strings.CutPrefix(e.Name(), socketPrefix); ok && len(name) == 2*tokenSize && e.Type() == os.ModeSocket &&
			errors.Is(unix.Connect(socket, &unix.SockaddrUnix{Name: path}), unix.ECONNREFUSED) {
			_ = unix.Unlink(path) // It may be another user's.
		}
	}
}
