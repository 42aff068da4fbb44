package agent

import (
	"fmt"
	"runtime"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// namespace is the network namespace that an agent was started in, which need
// not be that of the rest of its process.
type namespace struct {
	handle netns.NsHandle
	cookie uint64
}

func currentNamespace() (namespace, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return namespace{}, err
	}
	defer unix.Close(fd)
	var n namespace
	if n.cookie, err = namespaceCookie(fd); err == nil {
		n.handle, err = threadNamespace()
	}
	if err != nil {
		return namespace{}, fmt.Errorf("identify the network namespace: %w: it takes Linux 6.1 and /proc", err)
	}
	return n, nil
}

func threadNamespace() (netns.NsHandle, error) { return netns.GetFromPath("/proc/thread-self/ns/net") }

func namespaceCookie(socket int) (uint64, error) {
	return unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
}

// do runs f in the namespace. Entering needs CAP_SYS_ADMIN; being there already needs nothing.
func (n namespace) do(f func() error) error {
	runtime.LockOSThread()
	home, err := threadNamespace()
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer home.Close()
	if home.Equal(n.handle) {
		defer runtime.UnlockOSThread()
		return f()
	}
	if err = netns.Set(n.handle); err == nil {
		err = f()
	}
	// A thread that cannot go home stays locked, and so ends with its goroutine.
	if netns.Set(home) == nil {
		runtime.UnlockOSThread()
	}
	return err
}
