// Package status carries snapshots of endpoints from their processes to
// "xfab status", with or without an agent.
//
// A process answers only its own user and root. A snapshot has no room for
// keys, secrets, hellos or the contents of messages.
package status

import (
	"cmp"
	"slices"
	"strings"
)

// Endpoint is a snapshot of an endpoint or service. Its JSON form is part of
// "xfab status --json".
type Endpoint struct {
	// PID, UID and Command are the kernel's word; the rest is the process's.
	PID     int    `json:"pid"`
	UID     int    `json:"uid"`
	Command string `json:"command"`
	// Error, if not empty, says why the process gave no snapshot.
	Error string `json:"error,omitempty"`

	// ID tells the endpoint, with its services, from every other, also while it does not answer.
	ID string `json:"-"`

	// Name is the endpoint's, also for a service.
	Name string `json:"name"`
	Addr string `json:"addr"`
	// FixedPort is whether the program chose Addr's port.
	FixedPort bool   `json:"fixed_port"`
	Backend   string `json:"backend"`
	// Service is whether Regions, Buffered, Traffic, Drops and Lost repeat those of the endpoint
	// before it. Services that have no name, or have closed, count as that endpoint.
	Service  bool `json:"service"`
	Regions  int  `json:"regions"`
	Buffered int  `json:"buffered_bytes"`
	Activity
	Traffic
	Drops map[string]uint64 `json:"drops"`
	// Lost counts the lost peers by cause.
	Lost  map[string]uint64 `json:"lost_peers"`
	Peers []Peer            `json:"peers"`
}

// ServiceName is empty for the endpoint itself.
func (e *Endpoint) ServiceName() string {
	_, name, _ := strings.Cut(e.Addr, "/")
	return name
}

// Fold returns the endpoints, each with its services counted in.
func Fold(all []Endpoint) (endpoints []Endpoint) {
	for _, s := range all {
		if !s.Service || len(endpoints) == 0 || endpoints[len(endpoints)-1].ID != s.ID {
			s.Peers = slices.Clip(s.Peers)
			endpoints = append(endpoints, s)
			continue
		}
		e := &endpoints[len(endpoints)-1]
		e.Peers = append(e.Peers, s.Peers...)
		e.add(s.Activity)
	}
	return endpoints
}

// RoundTrips returns the peers' known round-trip times in seconds, the shortest first.
func (e *Endpoint) RoundTrips() (seconds []float64) {
	for _, p := range e.Peers {
		if p.RTTMicros > 0 {
			seconds = append(seconds, p.RTTMicros/1e6)
		}
	}
	slices.Sort(seconds)
	return seconds
}

// Paths counts the peers by what carries their small operations out and in, and their bulk.
func (e *Endpoint) Paths() (send, receive, bulk map[string]uint64) {
	send, receive, bulk = map[string]uint64{}, map[string]uint64{}, map[string]uint64{}
	for _, p := range e.Peers {
		if p.Idle {
			p.Send, p.Receive, p.Bulk = "idle", "idle", "idle"
		}
		send[cmp.Or(p.Send, "none")]++
		receive[cmp.Or(p.Receive, "none")]++
		bulk[cmp.Or(p.Bulk, "none")]++
	}
	return send, receive, bulk
}

// Peer is a snapshot of a peer.
type Peer struct {
	Addr string `json:"addr"`
	// Service is the one that this side dialled there, if any.
	Service string `json:"service"`
	// Path is the five fields after it as one line.
	Path    string `json:"path"`
	Device  string `json:"device"`
	Send    string `json:"send"`
	Receive string `json:"receive"`
	Bulk    string `json:"bulk"`
	Why     string `json:"why"`
	MTU     int    `json:"mtu"`
	// Idle is set if the faster path is only let go until the peer's next traffic.
	Idle bool `json:"idle"`

	RTTMicros      float64 `json:"rtt_us"`
	SilenceSeconds float64 `json:"silence_s"`
	Credit         int     `json:"credit_bytes"`
	// HeldUp is what holds up this side's sending, unreceived at the peer.
	// HoldsUp is what holds up the peer's, unreceived here. Each may be nil.
	HeldUp  *Backlog `json:"held_up"`
	HoldsUp *Backlog `json:"holds_up"`
	Activity
	Traffic
}

// Backlog is some unreceived messages, with the age of the oldest.
type Backlog struct {
	Messages   int     `json:"messages"`
	AgeSeconds float64 `json:"age_s"`
}

// Activity counts operations.
type Activity struct {
	MessagesSent      uint64  `json:"messages_sent"`
	MessagesReceived  uint64  `json:"messages_received"`
	Accesses          uint64  `json:"accesses"`
	Served            uint64  `json:"served"`
	ServedDirect      uint64  `json:"served_direct"`
	BytesSent         uint64  `json:"bytes_sent"`
	BytesReceived     uint64  `json:"bytes_received"`
	CreditStalls      uint64  `json:"credit_stalls"`
	Unreceived        int     `json:"unreceived"`
	UnreceivedSeconds float64 `json:"unreceived_age_s"`
	Pending           int     `json:"pending"`
	// Oldest is nil if nothing is pending.
	Oldest *Operation `json:"oldest"`
}

// PendingSeconds is the age of the oldest pending operation, or 0.
func (a *Activity) PendingSeconds() float64 {
	if a.Oldest == nil {
		return 0
	}
	return a.Oldest.AgeSeconds
}

func (a *Activity) add(b Activity) {
	a.MessagesSent += b.MessagesSent
	a.MessagesReceived += b.MessagesReceived
	a.Accesses += b.Accesses
	a.Served += b.Served
	a.ServedDirect += b.ServedDirect
	a.BytesSent += b.BytesSent
	a.BytesReceived += b.BytesReceived
	a.CreditStalls += b.CreditStalls
	a.Unreceived += b.Unreceived
	a.UnreceivedSeconds = max(a.UnreceivedSeconds, b.UnreceivedSeconds)
	if a.Pending += b.Pending; b.PendingSeconds() > a.PendingSeconds() {
		a.Oldest = b.Oldest
	}
}

// Operation is a pending operation.
type Operation struct {
	Kind string `json:"kind"`
	// Peer is empty for a receive from any peer.
	Peer       string  `json:"peer"`
	Tag        uint64  `json:"tag"`
	Len        int     `json:"len"`
	AgeSeconds float64 `json:"age_s"`
	Waiting    string  `json:"waiting"`
}

// Traffic counts packets.
type Traffic struct {
	SentXDP        uint64 `json:"sent_xdp"`
	SentKernel     uint64 `json:"sent_kernel"`
	ReceivedXDP    uint64 `json:"received_xdp"`
	ReceivedKernel uint64 `json:"received_kernel"`
	ReceivedRing   uint64 `json:"received_ring"`
	Retransmits    uint64 `json:"retransmits"`
	SentSHM        uint64 `json:"sent_shm"`
	ReceivedSHM    uint64 `json:"received_shm"`
	SentTCP        uint64 `json:"sent_tcp"`
	ReceivedTCP    uint64 `json:"received_tcp"`
	Direct         uint64 `json:"direct"`
}
