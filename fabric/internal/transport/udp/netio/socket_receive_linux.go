package netio

import (
	"net/netip"

	"golang.org/x/sys/unix"
)

const (
	// receiveBatch is the most datagrams or GSO batches from one system call.
	receiveBatch = 16
	// bulkBatch is the same while long batches arrive: more would leave the
	// processor's cache before they are read.
	bulkBatch = 2
	// slotSize fits any batch. The odd size keeps slots from sharing cache sets.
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
	n, errno := transfer(unix.SYS_RECVMMSG, s.fd, in.messages[:in.batch], 0)
	if errno == unix.EAGAIN {
		return list
	}
	if errno != 0 {
		// An ICMP error fails one call, and must not starve the datagrams.
		s.errors = true
		n, _ = transfer(unix.SYS_RECVMMSG, s.fd, in.messages[:in.batch], 0)
	}
	in.batch = receiveBatch
	for i := range n {
		a, truncated := &list[:len(list)+1][len(list)], in.messages[i].Flags&unix.MSG_TRUNC != 0
		decode(&in.messages[i], &in.envelopes[i], in.space[i*slotSize:], a, h)
		if len(a.Data) > slotSize/4 {
			in.batch = bulkBatch
		}
		if truncated || len(a.Data) == 0 {
			s.drops[dropMalformed]++
			continue
		}
		list = list[:len(list)+1]
	}
	return list
}

const (
	// errorBatch is the most ICMP errors and copies of keepalives from one system call.
	errorBatch = 16
	// errorSlot fits a keepalive with the headers of any tunnel.
	errorSlot = MaxKeepalive + 548
	// maxErrorBatches bounds the calls of one receiveErrors.
	maxErrorBatches = 64
)

type errorQueue struct {
	space     [errorBatch][errorSlot]byte
	messages  [errorBatch]message
	envelopes [errorBatch]envelope
}

func (q *errorQueue) init() {
	for i := range q.messages {
		q.messages[i].attach(&q.envelopes[i])
		q.envelopes[i].setData(q.space[i][:])
		q.messages[i].rewind()
	}
}

// receiveErrors appends at most errorBatch ICMP errors to list, which has the room,
// and gives the copies of keepalives to copied. The rest are our own kernel's
// refusals, which the sender has counted.
func (s *socket) receiveErrors(list []Arrival, h *host, copied func(frame []byte, ifindex int)) []Arrival {
	q, before := &s.reports, len(list)
	s.errors = true
	for i := 0; i < maxErrorBatches && s.errors && len(list) == before; i++ {
		n, _ := transfer(unix.SYS_RECVMMSG, s.fd, q.messages[:], unix.MSG_ERRQUEUE)
		s.errors = n == errorBatch
		for i := range n {
			var a Arrival
			if origin := decode(&q.messages[i], &q.envelopes[i], q.space[i][:], &a, h); origin == unix.SO_EE_ORIGIN_TIMESTAMPING {
				copied(a.Data, a.Ifindex)
			} else if a.ICMP != nil && len(a.Data) > 0 {
				list = append(list, a)
			}
		}
	}
	return list
}

// decode fills in a from a message, and readies that for the next call. origin is
// that of an entry of the error queue.
func decode(m *message, e *envelope, space []byte, a *Arrival, h *host) (origin byte) {
	const extendedError = 16 // the size of struct sock_extended_err, which its sender's address follows
	size := int(m.size)
	remote, port, scope := e.name.decode()
	if scope != 0 && m.Namelen > 0 {
		remote = remote.WithZone(h.zone(scope))
	}
	*a = Arrival{Data: space[:size:size], Segment: size, Remote: netip.AddrPortFrom(remote, port)}
	for rest := e.control[:m.Controllen]; len(rest) > 0; {
		var level, kind int32
		var data []byte
		switch level, kind, data, rest = nextControl(rest); {
		case level == unix.SOL_IPV6 && kind == unix.IPV6_PKTINFO && len(data) >= unix.SizeofInet6Pktinfo:
			a.Local, a.Ifindex = netip.AddrFrom16([16]byte(data)).Unmap(), int(native.Uint32(data[16:]))
		case level == unix.SOL_IP && kind == unix.IP_PKTINFO && len(data) >= unix.SizeofInet4Pktinfo:
			a.Local, a.Ifindex = netip.AddrFrom4([4]byte(data[8:])), int(native.Uint32(data))
		case level == unix.SOL_UDP && kind == unix.UDP_GRO && len(data) >= 4:
			a.Segment = int(native.Uint32(data))
		case (level == unix.SOL_IPV6 && kind == unix.IPV6_RECVERR || level == unix.SOL_IP && kind == unix.IP_RECVERR) && len(data) >= extendedError:
			if origin = data[4]; origin == unix.SO_EE_ORIGIN_ICMP || origin == unix.SO_EE_ORIGIN_ICMP6 {
				var reporter sockaddr
				copy(reporter[:], data[extendedError:])
				a.Reporter, _, _ = reporter.decode()
				a.ICMP = unix.Errno(uint8(native.Uint32(data))) // a byte fits an interface without allocation
			}
		}
	}
	m.rewind()
	return origin
}
