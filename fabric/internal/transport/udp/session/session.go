// Package session is the native protocol: one reliable connection as a pure
// state machine. Packets and the time go in; packets, through a netio.Route, and
// events come out. It owns no goroutine, socket or clock.
//
// An operation travels through these files:
//
//	initiator.go, stream.go   a message or request becomes a record of the stream
//	send.go                   the stream and long transfers are cut into packets
//	lane.go, recovery.go      which are remembered until acknowledged or lost
//	receive.go, seen.go       the peer checks a packet and finds it new
//	stream.go, target.go      joins the records, delivers and serves them
//	initiator.go              and the answer completes the operation
//
// Each direction has one ordered stream, so everything in it happens exactly
// once. Long transfers bypass it and are placed straight at their offsets. So does
// a lone small read or atomic, which the peer's XDP program may answer: direct.go
// sends it, and seat.go is the target's side. express.go has short cuts for the
// packets of a request and its answer.
//
// The owner calls Receive for each packet, Transmit after Stir, Settle before it
// reads Due, and Tick when that has come. Events are raised only from Receive and Tick.
package session

import (
	"encoding/binary"
	"io"
	"log/slog"
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/xdprma"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// Host is what the sessions of one endpoint share.
type Host struct {
	Port        netio.Port
	Regions     *region.Table
	PeerTimeout time.Duration
	// Strict keeps data on AF_XDP, or ends the session with the reason.
	Strict bool
	// Secret is nil without one.
	Secret *Secret
	// Entropy gives ids, tokens and keys, and never fails.
	Entropy io.Reader
	Logger  *slog.Logger
	// Budget bounds Buffered, beyond a floor for each session.
	Budget, Buffered int
	// Arena is the memory shared with the XDP program, or nil.
	Arena *xdprma.Heap

	Traffic transport.Traffic
	Drops   Drops
	// Records counts the messages, requests and answers that have arrived.
	Records uint64

	sessions int
	// awaited counts the handshakes and long transfers that are due by the kernel's socket.
	awaited int
	// probeTurn is the last time that nextProbe has handed out.
	probeTurn mono.Time
	// keepalive is room for building one.
	keepalive [floorPacket]byte
}

// ExpectsKernel tells whether packets are about to come through the kernel.
func (h *Host) ExpectsKernel() bool { return h.awaited > 0 }

func (h *Host) random() uint64 {
	var b [8]byte
	_, _ = h.Entropy.Read(b[:])
	return binary.LittleEndian.Uint64(b[:])
}

func (h *Host) params() wire.Params {
	p := wire.Params{PeerTimeout: h.PeerTimeout, Capacity: h.Port.Capacity()}
	if h.Secret == nil {
		p.Features |= wire.Direct
	}
	if h.Strict {
		p.Features |= wire.FastOnly
	}
	return p
}

type state uint8

const (
	dialing state = iota
	open
	closing // delivering what was sent before Close
	ending  // over, but Ended is yet to be raised
	ended
)

// Session is one end of a connection. It implements transport.Conn.
type Session struct {
	// Events and Stir are set by the owner before any call. Stir asks for a
	// Transmit, after which Due is read anew.
	Events transport.Events
	Stir   func()

	host   *Host
	id     wire.SessionID
	state  state
	remote netip.AddrPort
	route  netio.Route
	path   *netio.Path
	peer   wire.Params

	dial *dialer
	// accept is kept, to be repeated, until the dialer is heard.
	accept []byte

	lanes [wire.Lanes]lane
	// small is the lane of small operations.
	small  *lane
	window congestion
	trains trainPolicy
	// ackAt is when the acknowledgements owed must leave, or zero.
	ackAt mono.Time
	held  heldAck

	out outbound
	in  inbound
	// repairs are lost pieces, and transfers the unsent parts of long transfers.
	repairs, transfers pieces
	// transferTurn alternates a long stream with long transfers.
	transferTurn bool

	ops    initiator
	call   directCall
	served []service
	// admitted is whether the peer may reach memory.
	admitted bool

	life  liveness
	lease keepalives
	move  migration
	// why and abort are what this end and the peer are told of the ending.
	why   error
	abort wire.AbortReason

	traffic transport.Traffic
	// peerFlags is from the peer's last packet, and heardByXDP from its last on the fast lane.
	peerFlags  wire.Flags
	heardByXDP bool
}

func newSession(h *Host, id wire.SessionID, remote netip.AddrPort, route netio.Route) *Session {
	s := &Session{host: h, id: id, remote: remote, route: route, path: route.Path()}
	for i := range s.lanes {
		s.lanes[i] = newLane(wire.Lane(i))
	}
	s.small = &s.lanes[wire.KernelLane]
	h.sessions++
	return s
}

// establish opens the session after a handshake, which has proved the kernel lane.
func (s *Session) establish(now mono.Time, peer wire.Params, keys *keyPair) {
	s.state, s.peer = open, peer
	s.window = newCongestion(peer.Capacity)
	s.life = newLiveness(now, s.host.PeerTimeout, peer.PeerTimeout)
	for i := range s.lanes {
		l := &s.lanes[i]
		if keys != nil {
			l.sealer, l.opener = wire.NewGuard(keys.send, l.id), wire.NewGuard(keys.receive, l.id)
		}
		l.usable = l.id == wire.KernelLane
		l.ping = true
		l.sentAt = now
	}
	s.chooseLane()
}

// ID is the name of this end, which the peer's packets bear.
func (s *Session) ID() wire.SessionID { return s.id }

// Ended tells whether the last event has been raised, so that the owner can forget s.
func (s *Session) Ended() bool { return s.state == ended }
