package shm

import (
	"errors"

	"golang.org/x/sys/unix"
)

// newFile returns a memfd of size zero bytes, which nobody can resize.
func newFile(name string, size int) (int, error) {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_FSIZE, &limit) == nil && uint64(size) > limit.Cur {
		return -1, unix.EFBIG // Trying would raise a signal.
	}
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, err
	}
	if err = unix.Ftruncate(fd, int64(size)); err != nil {
		closeFile(&fd)
	}
	return fd, err
}

// seal leaves the mappings that exist as the only way to change a file.
func seal(fd int) error {
	_, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_FUTURE_WRITE|unix.F_SEAL_SEAL)
	return err
}

// checkFile fails unless reading size bytes of a neighbour's file can never fault or block.
func checkFile(fd, size int) error {
	const needed = unix.F_SEAL_SHRINK | unix.F_SEAL_FUTURE_WRITE
	var file unix.Stat_t
	var system unix.Statfs_t
	// Only files in memory have seals. Huge pages can run out, which faults.
	if seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0); err != nil || seals&needed != needed ||
		unix.Fstatfs(fd, &system) != nil || system.Type != unix.TMPFS_MAGIC ||
		unix.Fstat(fd, &file) != nil || file.Size < int64(size) {
		return unix.EBADF
	}
	return nil
}

// withinShare tells whether fewer than so many quarters of the process's descriptors
// were in use when it got fd, which was the lowest free one. The rest are the program's.
func withinShare(fd int, quarters uint64) bool {
	var limit unix.Rlimit
	return unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && uint64(fd) < limit.Cur/4*quarters
}

func closeFile(fd *int) {
	if *fd >= 0 {
		_ = unix.Close(*fd) // nothing waits to be written
		*fd = -1
	}
}

// discard closes descriptors of unknown kinds, some of which take long to close.
func discard(fds []int) {
	if len(fds) > 0 {
		go func() {
			for _, fd := range fds {
				closeFile(&fd)
			}
		}()
	}
}

// send never waits, whatever a neighbour has done to the socket's flags. to may be nil.
func send(socket int, to unix.Sockaddr, message []byte, fds ...int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	return unix.Sendmsg(socket, message, rights, to, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
}

// receive takes one message with up to two descriptors, and never waits. With EMFILE
// the message is there and its descriptors are lost.
func receive(socket int, message []byte) (n int, fds []int, err error) {
	var control [32]byte
	n, controlLen, flags, _, err := unix.Recvmsg(socket, message, control[:unix.CmsgSpace(8)], unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
	if errors.Is(err, unix.ECONNRESET) { // The other end was closed with messages unread.
		return 0, nil, nil
	}
	if err != nil {
		return 0, nil, err
	}
	messages, _ := unix.ParseSocketControlMessage(control[:controlLen]) // the kernel wrote it
	for _, m := range messages {
		more, _ := unix.ParseUnixRights(&m) // other kinds hold no descriptors
		fds = append(fds, more...)
	}
	if flags&unix.MSG_CTRUNC != 0 {
		discard(fds)
		return n, nil, unix.EMFILE
	}
	return n, fds, nil
}
