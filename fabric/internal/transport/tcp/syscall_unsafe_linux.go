package tcp

import (
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The sockets never block, so their calls skip the scheduler's bookkeeping.

// maxBuffers is the kernel's limit for one call.
const maxBuffers = 1024

func pollEvents(epoll int, events []unix.EpollEvent) int {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(epoll), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), 0, 0, 0)
	if errno != 0 {
		return 0
	}
	return int(n)
}

// vector is the buffers of one system call.
type vector struct {
	buffers []unix.Iovec
	length  int
}

// add appends as much of the buffers as the kernel takes and leaves v within most bytes.
func (v *vector) add(most int, buffers ...[]byte) {
	for _, b := range buffers {
		if len(v.buffers) == maxBuffers || v.length == most {
			return
		}
		b = b[:min(len(b), most-v.length)]
		iovec := unix.Iovec{Base: unsafe.SliceData(b)}
		iovec.SetLen(len(b))
		v.buffers, v.length = append(v.buffers, iovec), v.length+len(b)
	}
}

// transfer is sendmsg or recvmsg, and empties v. exhausted says that the socket has no more room or data.
func (v *vector) transfer(call uintptr, fd int) (n int, exhausted bool, errno unix.Errno) {
	message := unix.Msghdr{Iov: &v.buffers[0]}
	message.SetIovlen(len(v.buffers))
	moved, _, errno := unix.RawSyscall(call, uintptr(fd), uintptr(unsafe.Pointer(&message)), unix.MSG_NOSIGNAL)
	wanted := v.length
	clear(v.buffers)
	v.buffers, v.length = v.buffers[:0], 0
	switch {
	case errno == unix.EAGAIN:
		return 0, true, 0
	case errno == unix.EINTR:
		return 0, false, 0
	case errno != 0:
		return 0, false, errno
	case moved == 0:
		return 0, false, unix.EPIPE
	}
	return int(moved), int(moved) < wanted, 0
}

// vmsplice puts the pages of b in a pipe, as far as that has room.
func vmsplice(pipe int, b []byte) (n int, errno unix.Errno) {
	iovec := unix.Iovec{Base: unsafe.SliceData(b)}
	iovec.SetLen(len(b))
	moved, _, errno := unix.RawSyscall6(unix.SYS_VMSPLICE, uintptr(pipe), uintptr(unsafe.Pointer(&iovec)), 1, unix.SPLICE_F_NONBLOCK, 0, 0)
	return max(int(moved), 0), errno
}

// splice moves up to most bytes from a pipe to a socket. A broken one raises SIGPIPE.
func splice(pipe, fd, most int) (n int, errno unix.Errno) {
	moved, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(pipe), 0, uintptr(fd), 0, uintptr(most), unix.SPLICE_F_NONBLOCK)
	return max(int(moved), 0), errno
}

var onlySIGPIPE = func() (set unix.Sigset_t) {
	set.Val[0] = 1 << (unix.SIGPIPE - 1)
	return set
}()

// blockSIGPIPE stands in for MSG_NOSIGNAL until restoreSignals. In a C program the signal may be fatal.
func blockSIGPIPE() (before unix.Sigset_t) {
	runtime.LockOSThread()
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, &onlySIGPIPE, &before) // fails only for bad arguments
	return before
}

// restoreSignals first discards the SIGPIPE that a failed call may have raised.
func restoreSignals(mask *unix.Sigset_t, failed bool) {
	if failed {
		const setSize = 8 // the kernel's
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGTIMEDWAIT, uintptr(unsafe.Pointer(&onlySIGPIPE)), 0, uintptr(unsafe.Pointer(new(unix.Timespec))), setSize, 0, 0)
	}
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, mask, nil)
	runtime.UnlockOSThread()
}
