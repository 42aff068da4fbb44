package link

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

const threadNamespace = "/proc/thread-self/ns/net"

// namespace is the network namespace that a port was opened in. A socket stays
// in its own, but new ones are made in that of whichever thread runs us.
type namespace struct {
	file *os.File // nil without /proc, where we cannot tell namespaces apart
}

func currentNamespace() (namespace, error) {
	file, err := os.Open(threadNamespace)
	if err != nil && !errors.Is(err, os.ErrNotExist) && !errors.Is(err, os.ErrPermission) {
		return namespace{}, systemFault("open the network namespace", err)
	}
	return namespace{file}, nil
}

// do runs f on a thread that is in the namespace.
func (n namespace) do(f func() error) error {
	if n.file == nil {
		return f()
	}
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		home, err := n.visit(f)
		if home {
			runtime.UnlockOSThread() // or else the thread ends with this goroutine
		}
		result <- err
	}()
	return <-result
}

// visit runs f in the namespace, and reports whether the thread is back where it was.
func (n namespace) visit(f func() error) (home bool, err error) {
	origin, err := os.Open(threadNamespace)
	if err != nil {
		return true, err
	}
	defer origin.Close()
	here, err1 := origin.Stat()
	there, err2 := n.file.Stat()
	if err := errors.Join(err1, err2); err != nil {
		return true, err
	}
	if os.SameFile(here, there) {
		return true, f()
	}
	if err := unix.Setns(int(n.file.Fd()), unix.CLONE_NEWNET); err != nil {
		return true, fmt.Errorf("cannot enter the network namespace that the endpoint was opened in: %w; that needs CAP_SYS_ADMIN", err)
	}
	err = f()
	return unix.Setns(int(origin.Fd()), unix.CLONE_NEWNET) == nil, err
}

func (n namespace) close() {
	if n.file != nil {
		_ = n.file.Close()
	}
}
