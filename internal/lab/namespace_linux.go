package lab

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A Namespace is an anonymous network namespace whose loopback is up.
type Namespace struct {
	// Name labels errors; the kernel does not know it.
	Name string
	// Netlink acts inside the namespace, for whatever has no method here.
	Netlink *netlink.Handle

	file *os.File
}

// NewNamespace makes a namespace. Without the privilege its error is an os.ErrPermission.
func NewNamespace(name string) (*Namespace, error) {
	n := &Namespace{Name: name}
	err := onSpareThread(func() (err error) {
		if err = unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		if n.file, err = os.Open("/proc/thread-self/ns/net"); err != nil {
			return err
		}
		n.Netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		return err
	})
	if err == nil {
		err = n.SetUp("lo", true)
	}
	if err != nil {
		n.Close()
		if errors.Is(err, os.ErrPermission) {
			return nil, fmt.Errorf("make a network namespace: %w (run as root)", err)
		}
		return nil, fmt.Errorf("make a network namespace: %w", err)
	}
	return n, nil
}

// Close lets go of the namespace. The kernel removes it, with its interfaces,
// once its last process and socket are gone.
func (n *Namespace) Close() {
	if n.Netlink != nil {
		n.Netlink.Close()
	}
	if n.file != nil {
		_ = n.file.Close() // read-only: nothing can be lost
	}
}

// Do runs f inside the namespace, on another goroutine, and waits for it.
// Sockets that f opens stay in the namespace. Goroutines that f starts are NOT
// in it: code that opens sockets in the background needs Start.
func (n *Namespace) Do(f func() error) error {
	return onSpareThread(func() error {
		if err := unix.Setns(int(n.file.Fd()), unix.CLONE_NEWNET); err != nil {
			return n.wrap("enter", err)
		}
		return f()
	})
}

// Sysctl sets a network parameter such as "net.ipv4.ip_forward".
func (n *Namespace) Sysctl(key, value string) error {
	return n.wrap("set "+key, n.Do(func() error {
		return os.WriteFile("/proc/sys/"+strings.ReplaceAll(key, ".", "/"), []byte(value), 0)
	}))
}

func (n *Namespace) wrap(action string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("namespace %s: %s: %w", n.Name, action, err)
}

// onSpareThread runs f on a thread that ends with it, so f may change the
// thread's namespace and affinity for good.
func onSpareThread(f func() error) error {
	result := make(chan error, 1)
	go func() {
		err := errors.New("the function ended its goroutine")
		defer func() { result <- err }()
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			err = f()
			return
		}
		// The main thread never ends and /proc/self follows it: occupy it and take another.
		defer runtime.UnlockOSThread()
		err = onSpareThread(f)
	}()
	return <-result
}
