package netio

import (
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The socket never blocks, so its calls skip the scheduler's bookkeeping.

// A message is the kernel's struct mmsghdr.
type message struct {
	unix.Msghdr
	size uint32
}

// An envelope is the memory that a message points to.
type envelope struct {
	name    sockaddr
	data    unix.Iovec
	control [controlSpace]byte
}

// controlSpace fits the most that comes at once: a packet's addresses and an error.
const controlSpace = 160

func (m *message) attach(e *envelope) {
	m.Name, m.Iov, m.Control = &e.name[0], &e.data, &e.control[0]
	m.SetIovlen(1)
}

func (e *envelope) setData(b []byte) {
	e.data.Base = unsafe.SliceData(b)
	e.data.SetLen(len(b))
}

// transfer is sendmmsg or recvmmsg.
func transfer(call uintptr, fd int, ms []message, flags int) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(&ms[0])), uintptr(len(ms)), uintptr(flags), 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

func sendTo(fd int, data []byte, to *sockaddr) unix.Errno {
	_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data)), 0,
		uintptr(unsafe.Pointer(to)), uintptr(len(to)))
	return errno
}

// putControl writes a control message's header at the aligned start of b. It
// returns the room for its data, and the bytes used.
func putControl(b []byte, level, kind int32, size int) ([]byte, int) {
	used := unix.CmsgSpace(size)
	clear(b[:used])
	h := (*unix.Cmsghdr)(unsafe.Pointer(&b[0]))
	h.Level, h.Type = level, kind
	h.SetLen(unix.CmsgLen(size))
	return b[unix.CmsgLen(0):unix.CmsgLen(size)], used
}

// nextControl splits the first control message off b. data is nil at the end.
func nextControl(b []byte) (level, kind int32, data, rest []byte) {
	if len(b) < unix.SizeofCmsghdr {
		return 0, 0, nil, nil
	}
	h := (*unix.Cmsghdr)(unsafe.Pointer(&b[0]))
	size := int(h.Len) - unix.CmsgLen(0)
	if size < 0 || int(h.Len) > len(b) {
		return 0, 0, nil, nil
	}
	return h.Level, h.Type, b[unix.CmsgLen(0):h.Len], b[min(unix.CmsgSpace(size), len(b)):]
}

// socketDrops is how many datagrams the kernel dropped at the socket.
func socketDrops(fd int) uint64 {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_, _, _ = unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0) // on failure it stays zero
	return uint64(info[unix.SK_MEMINFO_DROPS])
}

// A sockaddr is the kernel's sockaddr_in or sockaddr_in6.
type sockaddr [unix.SizeofSockaddrInet6]byte

func newSockaddr(family int, addr netip.AddrPort, scope int) (s sockaddr) {
	native.PutUint16(s[0:], uint16(family))
	be.PutUint16(s[2:], addr.Port())
	if family == unix.AF_INET {
		*(*[4]byte)(s[4:]) = addr.Addr().As4()
	} else {
		*(*[16]byte)(s[8:]) = addr.Addr().As16()
		native.PutUint32(s[24:], uint32(scope))
	}
	return s
}

func (s *sockaddr) decode() (addr netip.Addr, port uint16, scope int) {
	if native.Uint16(s[0:]) == unix.AF_INET {
		return netip.AddrFrom4([4]byte(s[4:])), be.Uint16(s[2:]), 0
	}
	return netip.AddrFrom16([16]byte(s[8:])).Unmap(), be.Uint16(s[2:]), int(native.Uint32(s[24:]))
}
