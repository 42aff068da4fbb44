package netio

import (
	"net/netip"

	"golang.org/x/sys/unix"
)

const (
	// receiveBatch is the most datagrams or trains from one system call.
	receiveBatch = 16
	// trainBatch is the same while trains arrive: more would leave the
	// processor's cache before they are read.
	trainBatch = 2
	// slotSize fits any train. The odd size keeps slots from sharing cache sets.
	slotSize = 64<<10 + 320
)

type inbox struct {
	space     []byte
	batch     int
	messages  [receiveBatch]message
	envelopes [receiveBatch]envelope
}

func (in *inbox) init() {
	in.space, in.batch = make([]byte, receiveBatch*slotSize), receiveBatch
	for i := range in.messages {
		in.messages[i].attach(&in.envelopes[i])
		in.envelopes[i].setData(in.space[i*slotSize:][:slotSize])
		in.messages[i].rewind()
	}
}

// rewind restores the sizes that the kernel overwrites.
func (m *message) rewind() {
	m.Namelen = uint32(len(sockaddr{}))
	m.SetControllen(controlSpace)
}

// receive appends at most receiveBatch arrivals to list, which has the room.
func (s *socket) receive(list []Arrival, h *host) []Arrival {
	in := &s.in
	n := 0
	if !s.bounced {
		var errno unix.Errno
		n, errno = transfer(unix.SYS_RECVMMSG, s.fd, in.messages[:in.batch], 0)
		if errno == unix.EAGAIN {
			return list
		}
		s.bounced, in.batch = errno != 0, receiveBatch
	}
	bounces := 0
	if s.bounced {
		// Half the batch is kept for datagrams, so that errors cannot starve them.
		bounces, _ = transfer(unix.SYS_RECVMMSG, s.fd, in.messages[:receiveBatch/2], unix.MSG_ERRQUEUE)
		var errno unix.Errno
		n, errno = transfer(unix.SYS_RECVMMSG, s.fd, in.messages[bounces:], 0)
		s.bounced = bounces == receiveBatch/2 || errno != 0 && errno != unix.EAGAIN
	}
	for i := range bounces + n {
		list = list[:len(list)+1]
		a := &list[len(list)-1]
		s.decode(i, a, h)
		if len(a.Data) > slotSize/4 {
			in.batch = trainBatch
		}
		// An empty datagram only keeps a neighbour entry alive, and an error
		// without a Bounce is our own kernel's, which the sender has counted.
		if len(a.Data) == 0 || i < bounces && a.Bounce == nil {
			list = list[:len(list)-1]
		}
	}
	return list
}

// decode fills in a from message i, and readies that for the next call.
func (s *socket) decode(i int, a *Arrival, h *host) {
	m, e := &s.in.messages[i], &s.in.envelopes[i]
	size := int(m.size)
	remote, port, scope := e.name.decode()
	if scope != 0 {
		remote = remote.WithZone(h.zone(scope))
	}
	*a = Arrival{Data: s.in.space[i*slotSize:][:size:size], Segment: size, Remote: netip.AddrPortFrom(remote, port)}
	if !s.wildcard() {
		a.Local = s.bound.Addr()
	}
	for rest := e.control[:m.Controllen]; len(rest) > 0; {
		var level, kind int32
		var data []byte
		switch level, kind, data, rest = nextControl(rest); {
		case level == unix.SOL_IPV6 && kind == unix.IPV6_PKTINFO && len(data) >= unix.SizeofInet6Pktinfo:
			a.Local = netip.AddrFrom16([16]byte(data)).Unmap()
		case level == unix.SOL_IP && kind == unix.IP_PKTINFO && len(data) >= unix.SizeofInet4Pktinfo:
			a.Local = netip.AddrFrom4([4]byte(data[8:]))
		case level == unix.SOL_UDP && kind == unix.UDP_GRO && len(data) >= 4:
			a.Segment = int(native.Uint32(data))
		case (level == unix.SOL_IPV6 && kind == unix.IPV6_RECVERR || level == unix.SOL_IP && kind == unix.IP_RECVERR) && len(data) > 4:
			// struct sock_extended_err starts with the errno and its origin.
			if origin := data[4]; origin == unix.SO_EE_ORIGIN_ICMP || origin == unix.SO_EE_ORIGIN_ICMP6 {
				a.Bounce = unix.Errno(uint8(native.Uint32(data))) // a byte fits an interface without allocation
			}
		}
	}
	if m.Flags&unix.MSG_TRUNC != 0 && a.Bounce == nil {
		s.drops[dropMalformed]++
		a.Data = nil
	}
	m.rewind()
}
