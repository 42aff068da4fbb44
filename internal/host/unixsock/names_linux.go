package unixsock

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
)

func prefix(kind string) string { return "@xfab/" + kind + "/" }

// Listen listens under a new name of that kind.
func Listen(kind string) (*net.UnixListener, error) {
	return net.ListenUnix("unixpacket", &net.UnixAddr{Name: prefix(kind) + rand.Text()})
}

// Find lists the names of that kind, and of the kinds below it, in the calling
// thread's network namespace.
func Find(kind string) ([]string, error) {
	table, err := os.ReadFile("/proc/thread-self/net/unix")
	if errors.Is(err, os.ErrNotExist) {
		return nil, errors.New("cannot list the local sockets without /proc: mount it (mount -t proc proc /proc)")
	}
	if err != nil {
		return nil, fmt.Errorf("list the local sockets: %w", err)
	}
	const listening = "00010000"
	var names []string
	wanted := " " + prefix(kind)
	for line := range strings.Lines(string(table)) {
		if !strings.Contains(line, wanted) {
			continue
		}
		// The fields are Num, RefCount, Protocol, Flags, Type, St, Inode and Path.
		if f := strings.Fields(line); len(f) == 8 && f[3] == listening && strings.HasPrefix(f[7], wanted[1:]) {
			names = append(names, f[7])
		}
	}
	return names, nil
}

// Dial connects to a name from Find. It never waits for the listener.
func Dial(name string) (*Conn, error) {
	c, err := net.DialUnix("unixpacket", nil, &net.UnixAddr{Name: name})
	if err != nil {
		return nil, err
	}
	return newConn(c)
}

// IsKind is whether Find would list name under kind.
func IsKind(name, kind string) bool { return strings.HasPrefix(name, prefix(kind)) }
