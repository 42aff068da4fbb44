package netio

import (
	"net/netip"

	"golang.org/x/sys/unix"
)

const (
	// sendBatch is the most datagrams and GSO batches in one system call.
	sendBatch = 64
	// sendSpace holds a full GSO batch behind whatever came before it, and is small
	// enough to stay in the processor's cache.
	sendSpace = 128 << 10
	// maxSegments is the longest GSO batch that every kernel takes.
	maxSegments = 64
	// maxSendTries bounds the errors of other datagrams that one send sits out.
	maxSendTries = 5
)

// A target is a destination and a source, as the kernel wants them.
type target struct {
	name        sockaddr
	control     [40]byte // the source address
	controlSize int
	// noGSO is set once the way there has refused segmentation offload.
	noGSO bool
}

// target addresses remote, from source if that is valid. scope is the interface of a link-local remote.
func (s *socket) target(remote netip.AddrPort, source netip.Addr, scope int) target {
	t := target{name: newSockaddr(s.family, remote, scope), noGSO: !s.gso}
	var info []byte
	switch {
	case !s.wildcard() || !source.IsValid():
	case remote.Addr().Is4() != source.Is4():
	case source.Is4():
		info, t.controlSize = putControl(t.control[:], unix.SOL_IP, unix.IP_PKTINFO, unix.SizeofInet4Pktinfo)
		*(*[4]byte)(info[4:]) = source.As4()
	default:
		info, t.controlSize = putControl(t.control[:], unix.SOL_IPV6, unix.IPV6_PKTINFO, unix.SizeofInet6Pktinfo)
		*(*[16]byte)(info) = source.As16()
	}
	return t
}

// A parcel is a datagram or a GSO batch, waiting in the outbox's space.
type parcel struct {
	to         *target
	start, end int
	segment    int
	// room is how many more datagrams may join.
	room int
}

func (p *parcel) datagrams() int { return max(1, (p.end-p.start+p.segment-1)/max(p.segment, 1)) }

type outbox struct {
	space []byte
	used  int
	// parcels[sent:count] wait to be sent.
	sent, count int
	parcels     [sendBatch]parcel
	messages    [sendBatch]message
	envelopes   [sendBatch]envelope
	// strangers are the targets of parcels that have no route.
	strangers [sendBatch]target
}

func (o *outbox) init() {
	o.space = make([]byte, sendSpace)
	for i := range o.messages {
		o.messages[i].attach(&o.envelopes[i])
	}
}

// buffer returns room for a datagram, or nil while the kernel takes no more.
func (s *socket) buffer(size int) []byte {
	o := &s.out
	if (o.count == sendBatch || o.used+size > sendSpace) && !s.flush() {
		return nil
	}
	return o.space[o.used : o.used+size : o.used+size]
}

// commit queues the first n bytes of the last buffer.
func (s *socket) commit(to *target, n int, batch bool) {
	o := &s.out
	start := o.used
	o.used += n
	if batch && o.count > 0 {
		if p := &o.parcels[o.count-1]; p.room > 0 && n <= p.segment && (p.to == to || *p.to == *to) {
			p.end = o.used
			if p.room--; n < p.segment {
				p.room = 0
			} else if p.room == 0 {
				// The receiver can work on this GSO batch while the next is built.
				s.flush()
			}
			return
		}
	}
	p := parcel{to: to, start: start, end: o.used, segment: n}
	if batch && !to.noGSO && n > 0 {
		p.room = min(maxSegments, maxDatagram/n) - 1
	}
	o.parcels[o.count] = p
	o.count++
}

// sendOnce sends one datagram, and all that waits before it.
func (s *socket) sendOnce(to target, data []byte) {
	if len(data) > maxDatagram {
		s.drops[dropTooLong]++
		return
	}
	b := s.buffer(len(data))
	if b == nil {
		s.drops[dropQueueFull]++
		return
	}
	s.out.strangers[s.out.count] = to
	s.commit(&s.out.strangers[s.out.count], copy(b, data), false)
	s.flush()
}

// sendCopied sends one datagram, after all that waits, and has the kernel put the
// frame on the error queue as it enters the device's queue. confirm tells the
// kernel that the next hop is known to work.
func (s *socket) sendCopied(to *target, data []byte, confirm bool) (errno unix.Errno) {
	if s.out.count > 0 && !s.flush() {
		s.drops[dropQueueFull]++
		return unix.EAGAIN
	}
	o, flags := &s.out, 0
	o.parcels[0] = parcel{to: to, end: copy(o.space, data), segment: len(data)}
	o.address(0, len(data))
	if s.copies {
		request, used := putControl(o.envelopes[0].control[to.controlSize:], unix.SOL_SOCKET, unix.SO_TIMESTAMPING, 4)
		native.PutUint32(request, unix.SOF_TIMESTAMPING_TX_SCHED)
		o.messages[0].SetControllen(to.controlSize + used)
	}
	if confirm {
		flags = unix.MSG_CONFIRM
	}
	s.errors = true
	for range maxSendTries { // as in flush
		previous := errno
		if _, errno = transfer(unix.SYS_SENDMMSG, s.fd, o.messages[:1], flags); errno == 0 || errno == previous {
			break
		}
	}
	if errno != 0 {
		s.drops[sendDrop(errno)]++
	}
	return errno
}

// flush reports whether the outbox is empty afterwards.
func (s *socket) flush() bool {
	o := &s.out
	// The kernel has less to copy and check for a lone datagram's own call. The loop below sorts out failures.
	if p := &o.parcels[0]; o.count == 1 && p.to.controlSize == 0 && p.end-p.start <= p.segment {
		if sendTo(s.fd, o.space[p.start:p.end], &p.to.name) == 0 {
			o.count, o.used = 0, 0
			return true
		}
		s.errors = true
	}
	for i := o.sent; i < o.count; i++ {
		o.address(i, o.parcels[i].end)
	}
	// An ICMP error for any peer fails the next send once, whatever its target.
	// So only the same error twice running is the parcel's own.
	var previous unix.Errno
	for tries := 0; o.sent < o.count; {
		n, errno := transfer(unix.SYS_SENDMMSG, s.fd, o.messages[o.sent:o.count], 0)
		if o.sent += n; o.sent == o.count {
			break
		}
		if errno == unix.EAGAIN {
			return false
		}
		s.errors = true
		if tries++; n > 0 {
			previous, tries = 0, 0
		} else if errno == previous || tries >= maxSendTries {
			s.refused(o.sent, errno)
			o.sent++
			previous, tries = 0, 0
		} else {
			previous = errno
		}
	}
	o.sent, o.count, o.used = 0, 0, 0
	return true
}

// address makes message i send its parcel's bytes up to end.
func (o *outbox) address(i, end int) {
	p, m, e := &o.parcels[i], &o.messages[i], &o.envelopes[i]
	e.name, m.Namelen = p.to.name, uint32(len(e.name))
	e.setData(o.space[p.start:end])
	*(*[len(p.to.control)]byte)(e.control[:]) = p.to.control
	size := p.to.controlSize
	if end-p.start > p.segment {
		segment, used := putControl(e.control[size:], unix.SOL_UDP, unix.UDP_SEGMENT, 2)
		native.PutUint16(segment, uint16(p.segment))
		size += used
	}
	m.SetControllen(size)
}

// refused deals with parcel i, which the kernel will not send as it is.
func (s *socket) refused(i int, errno unix.Errno) {
	o := &s.out
	p := &o.parcels[i]
	// EIO is a device without checksum offload, or IPsec. The others may also be
	// a segment beyond the MTU, and then the single datagrams fail too.
	if p.datagrams() == 1 || errno != unix.EIO && errno != unix.EINVAL && errno != unix.EMSGSIZE {
		s.drops[sendDrop(errno)] += uint64(p.datagrams())
		return
	}
	for ; p.start < p.end; p.start += p.segment {
		end := min(p.start+p.segment, p.end)
		o.address(i, end)
		if _, errno := transfer(unix.SYS_SENDMMSG, s.fd, o.messages[i:i+1], 0); errno != 0 {
			s.drops[sendDrop(errno)]++
		} else if end-p.start == p.segment {
			p.to.noGSO = true
		}
	}
}

func sendDrop(errno unix.Errno) drop {
	switch errno {
	case unix.EMSGSIZE:
		return dropTooLong
	case unix.ENOBUFS, unix.EAGAIN:
		return dropQueueFull
	case unix.ENETUNREACH, unix.EHOSTUNREACH, unix.ENETDOWN, unix.ENODEV, unix.EADDRNOTAVAIL:
		return dropNoRoute
	case unix.EPERM:
		return dropFirewall
	}
	return dropSendFailed
}
