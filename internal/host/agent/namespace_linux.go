package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// Namespace is the network namespace of an agent or a client, which need
// not be that of the rest of its process.
type Namespace struct {
	handle netns.NsHandle
	cookie uint64
}

// CurrentNamespace holds that of the calling thread.
func CurrentNamespace() (n Namespace, err error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		n.cookie, err = namespaceCookie(fd)
		_ = unix.Close(fd)
	}
	if errors.Is(err, unix.ENOPROTOOPT) {
		return Namespace{}, refuse(ErrUnsupported, "AF_XDP takes Linux 6.1, and this kernel (%s) cannot identify a network namespace", KernelRelease())
	}
	if err == nil {
		n.handle, err = threadNamespace()
	}
	if err != nil {
		return Namespace{}, explain(fmt.Errorf("identify the network namespace: %w", err))
	}
	return n, nil
}

func threadNamespace() (netns.NsHandle, error) {
	const path = "/proc/thread-self/ns/net"
	handle, err := netns.GetFromPath(path)
	if err != nil {
		return handle, explain(&fs.PathError{Op: "open", Path: path, Err: err})
	}
	return handle, nil
}

func namespaceCookie(socket int) (uint64, error) {
	return unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
}

// Do runs f in the namespace. Entering needs CAP_SYS_ADMIN; being there already needs nothing.
func (n Namespace) Do(f func() error) error {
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

// Close lets go of the namespace.
func (n *Namespace) Close() { n.handle.Close() }
