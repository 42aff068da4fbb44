// Package status carries snapshots of endpoints from their processes to
// "xfab status", with or without an agent.
//
// A process answers only its own user and root. A snapshot has no room for
// keys, secrets, hellos or the contents of messages.
package status

// Endpoint is a snapshot of an endpoint or service. Its JSON form is part of
// "xfab status --json".
type Endpoint struct {
	// PID, UID and Command are the kernel's word; the rest is the process's.
	PID     int    `json:"pid"`
	UID     int    `json:"uid"`
	Command string `json:"command"`
	// Error, if not empty, says why the process gave no snapshot.
	Error string `json:"error,omitempty"`

	Addr    string `json:"addr"`
	Backend string `json:"backend"`
	// Service is whether Regions, Buffered, Traffic and Drops repeat those of the endpoint before it.
	Service  bool `json:"service"`
	Regions  int  `json:"regions"`
	Buffered int  `json:"buffered_bytes"`
	Activity
	Traffic
	Drops map[string]uint64 `json:"drops"`
	Peers []Peer            `json:"peers"`
}

// Peer is a snapshot of a peer.
type Peer struct {
	Addr string `json:"addr"`
	// Path is the five fields after it as one line.
	Path    string `json:"path"`
	Device  string `json:"device"`
	Send    string `json:"send"`
	Receive string `json:"receive"`
	Bulk    string `json:"bulk"`
	Why     string `json:"why"`
	MTU     int    `json:"mtu"`

	RTTMicros      float64 `json:"rtt_us"`
	SilenceSeconds float64 `json:"silence_s"`
	Credit         int     `json:"credit_bytes"`
	Activity
	Traffic
}

// Activity counts operations.
type Activity struct {
	MessagesSent     uint64 `json:"messages_sent"`
	MessagesReceived uint64 `json:"messages_received"`
	Accesses         uint64 `json:"accesses"`
	CreditStalls     uint64 `json:"credit_stalls"`
	Unreceived       int    `json:"unreceived"`
	Pending          int    `json:"pending"`
	// Oldest is nil if nothing is pending.
	Oldest *Operation `json:"oldest"`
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
