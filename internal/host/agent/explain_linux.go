package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/host/unixsock"
)

// environmentError is a failure that is the fault of neither the kernel's
// version nor the device, with its remedy.
type environmentError struct {
	cause  error
	remedy string
}

func (e *environmentError) Error() string { return e.cause.Error() + ": " + e.remedy }
func (e *environmentError) Unwrap() error { return e.cause }

// explain adds the remedy for a shortage or a missing mount, and leaves any other error as it is.
func explain(err error) error {
	missing := func(dir string) bool {
		var path *fs.PathError
		return errors.As(err, &path) && errors.Is(path, fs.ErrNotExist) && strings.HasPrefix(path.Path, dir)
	}
	switch {
	case err == nil || explained(err):
	case errors.Is(err, unix.EMFILE):
		return &environmentError{err, "raise the process's limit (ulimit -n)"}
	case errors.Is(err, unix.ENFILE):
		return &environmentError{err, "raise the host's limit (sysctl fs.file-max)"}
	case errors.Is(err, unix.ENOMEM):
		return &environmentError{err, "free memory, or raise the limit of the process's cgroup"}
	case missing("/sys/"):
		return &environmentError{err, "mount /sys (mount -t sysfs sysfs /sys)"}
	case missing("/proc/"):
		return &environmentError{err, "mount /proc (mount -t proc proc /proc)"}
	}
	return err
}

func explained(err error) bool { return errors.As(err, new(*environmentError)) }

// explainLoad says why the program could not be loaded.
func explainLoad(err error) error {
	switch err = explain(err); {
	case explained(err):
		return err
	case errors.Is(err, unix.EACCES) && errors.As(err, new(*ebpf.VerifierError)) && HasCapability(os.Getpid(), unix.CAP_PERFMON):
		return refuse(ErrUnsupported, "the verifier of Linux %s rejects the program: %v: programs will use kernel UDP", KernelRelease(), err)
	case errors.Is(err, os.ErrPermission):
		remedy := "run 'xfab up' with sudo"
		if os.Geteuid() == 0 {
			remedy = "root lacks them here, or a sandbox forbids bpf(2): run 'xfab up' on the host, or in a privileged container"
		}
		return refuse(ErrDenied, "attaching an XDP program needs root (CAP_BPF, CAP_PERFMON, CAP_NET_ADMIN and CAP_NET_RAW): %s", remedy)
	case !KernelAtLeast(6, 1):
		return refuse(ErrUnsupported, "%v: it takes Linux 6.1, and this is %s", err, KernelRelease())
	case errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EINVAL) || errors.Is(err, ebpf.ErrNotSupported):
		return refuse(ErrUnsupported, "%v: see that the kernel has CONFIG_BPF_SYSCALL and CONFIG_XDP_SOCKETS", err)
	}
	return refuse(ErrUnsupported, "%v: programs will use kernel UDP", err)
}

// spareDescriptors fails unless there are enough to load and attach the program.
// Without one, the loader's probes take the kernel for too old, and remember that.
func spareDescriptors() error {
	const needed = 32
	var fds []int
	defer func() { unixsock.CloseAll(fds) }()
	for range needed {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		if err != nil {
			return explain(fmt.Errorf("loading the XDP program takes %d free descriptors: %w", needed, err))
		}
		fds = append(fds, fd)
	}
	return nil
}
