// Package agent lets processes without privileges receive past the kernel's stack.
//
// An agent holds the XDP or tc program on one interface and is never on the data
// path. A client proves that a port is its own by passing the bound UDP socket,
// and gets bound AF_XDP sockets, a ring, or both. They are its own for as long as its
// connection to the agent lasts.
package agent

import (
	"errors"
	"fmt"
	"log/slog"

	"github.com/xfab-io/xfab/bpf"
)

// The kinds of refusal. An error's own text gives the cause and the remedy.
var (
	// ErrNoAgent means that no agent serves the interface.
	ErrNoAgent = errors.New("no agent")
	// ErrBusy means that the queues, or the interface, belong to someone else.
	ErrBusy = errors.New("busy")
	// ErrDenied means a missing privilege or membership, or a spent quota.
	ErrDenied = errors.New("denied")
	// ErrUnsupported means that the kernel or the device cannot do it.
	ErrUnsupported = errors.New("unsupported")
	// ErrNotAnswering means that the agent is stopped or stuck. A Watcher tells when it goes on.
	ErrNotAnswering = errors.New("not answering")
)

// The reasons for which a Lease forbids a flow to bypass the kernel.
var (
	// ErrIPsec means that an IPsec policy may cover the flow, or that the policies cannot be read.
	ErrIPsec = errors.New("IPsec")
	// ErrTrafficControl means that the interface has a shaping qdisc, a tc filter, a tcx program or an nftables egress chain.
	ErrTrafficControl = errors.New("traffic control")
)

// refusal is an error of one of those kinds, whose text does not repeat the kind.
type refusal struct {
	kind error
	text string
}

func (r *refusal) Error() string { return r.text }
func (r *refusal) Unwrap() error { return r.kind }

func refuse(kind error, format string, args ...any) error {
	return &refusal{kind, fmt.Sprintf(format, args...)}
}

// The attach modes.
const (
	Auto    = "auto"
	Native  = "native"
	Generic = "generic"
	TC      = "tc"
)

// Modes lists them.
var Modes = []string{Auto, Native, Generic, TC}

// DefaultQuota is how many bytes one user's sockets, rings and shared memory may lock.
const DefaultQuota = 256 << 20

// Config describes an agent.
type Config struct {
	// Interface is the name of the interface.
	Interface string
	// Mode is Auto, which is the default, Native, Generic or TC.
	Mode string
	// Group, a name or a number, is given rings. XDPGroup is also given AF_XDP sockets,
	// which can send any frame. Empty means nobody. Root is given both.
	Group, XDPGroup string
	// Quota bounds the memory, in bytes, that one user other than root locks, in
	// sockets, in rings and shared with the program. Zero means DefaultQuota.
	Quota int
	// Metrics is where the agent's process serves metrics, for Status to show.
	Metrics string
	// Logger is told of claims and refusals. If nil, nothing is logged.
	Logger *slog.Logger
	// BeforeFilter, if set, is called before the agent first adds a tc filter. That would
	// outlast a killed agent, doing nothing, unless another process calls bpf.RemoveFilter.
	BeforeFilter func(ifindex int)

	// embedded marks an agent that lasts only as long as one endpoint of its process.
	embedded bool
	// awaitTurn, if set, may hold back the claim that comes with this UDP socket.
	awaitTurn func(port int)
	// mapFirst forces the order that kernels before 6.4 need.
	mapFirst bool
}

// Status describes a running agent. Its JSON form is part of "xfab status --json".
type Status struct {
	Interface string `json:"interface"`
	Ifindex   int    `json:"ifindex"`
	Driver    string `json:"driver"`
	MTU       int    `json:"mtu"`
	PID       int    `json:"pid"`
	// Embedded is whether an endpoint attached the program for its own lifetime.
	Embedded bool `json:"embedded"`
	// Mode is Native, Generic or TC. Why gives the reason for it, and Cost what it
	// does to other traffic.
	Mode string `json:"mode"`
	Why  string `json:"why"`
	Cost string `json:"cost"`
	// Group and XDPGroup are as in Config. Allowed is whether the asker is served,
	// and AllowedXDP whether it may have AF_XDP sockets.
	Group      string `json:"group"`
	XDPGroup   string `json:"xdp_group"`
	Allowed    bool   `json:"allowed"`
	AllowedXDP bool   `json:"allowed_xdp"`
	Quota      int    `json:"quota_bytes"`
	Metrics    string `json:"metrics"`
	// Queues counts the receive queues, and Owners lists those that are held.
	Queues  int          `json:"queues"`
	Owners  []Owner      `json:"owners"`
	Rings   []RingOwner  `json:"rings"`
	Packets bpf.Counters `json:"packets"`
	// Claims and Refusals count the answers to Claim.
	Claims   uint64 `json:"claims"`
	Refusals uint64 `json:"refusals"`
	Sockets

	version int // of the agent's protocol
}

// Sockets describes those that root would be given now.
type Sockets struct {
	// CopyWhy is empty if they would ask the driver for zero-copy.
	CopyWhy    CopyReason `json:"copy_why"`
	QueueBytes int        `json:"queue_bytes"`
	// Memlock is the most that the agent may lock, or zero if it has no limit.
	Memlock int `json:"memlock_bytes"`
}

// CopyReason says why a socket copies its frames.
type CopyReason string

// Owner describes a queue that is held. Of another user's, only root sees more than Queue.
type Owner struct {
	Queue    int    `json:"queue"`
	Hidden   bool   `json:"hidden"`
	PID      int    `json:"pid"`
	UID      int    `json:"uid"`
	Addr     string `json:"addr"`
	ZeroCopy bool   `json:"zero_copy"`
	Locked   int    `json:"locked_bytes"`
	// Dropped counts packets that found the socket full.
	Dropped uint64 `json:"dropped"`
	// CopyWhy is empty with ZeroCopy.
	CopyWhy CopyReason `json:"copy_why"`
}

// RingOwner describes a ring. Of another user's, only root sees more than that it exists.
type RingOwner struct {
	Hidden bool   `json:"hidden"`
	PID    int    `json:"pid"`
	UID    int    `json:"uid"`
	Addr   string `json:"addr"`
	Locked int    `json:"locked_bytes"`
	// Overflows counts packets that found the ring full, and went to the UDP socket.
	Overflows uint64 `json:"overflows"`
}
