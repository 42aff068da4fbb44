package fabric

import (
	"log/slog"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// DefaultPort is the port of an address that names none.
const DefaultPort = transport.DefaultPort

// Config says how to open an endpoint. The zero Config works: it gives an
// endpoint that connects to others and accepts nobody.
type Config struct {
	// Name names the endpoint in "xfab status" and in metrics, in up to 128 bytes.
	// The default is the program's name.
	Name string
	// Listen is where to accept peers: "host:port", ":port" for every address, or
	// "host" for DefaultPort. Port 0 picks a free one. If empty, nobody is accepted.
	Listen string
	// Backend is "auto" (the default), "xdp", "udp", "shm", "tcp", "verbs", "gni"
	// or "ofi:PROVIDER". Backends lists those that this program has.
	Backend string
	// Device is the interface or device to use. The default is where the route
	// to each peer leads.
	Device string
	// Secret is the protection domain: it authenticates peers and encrypts.
	// Both sides need the same one, or nil. An empty one is an error.
	Secret []byte
	// Admit decides on each dialer, and nil admits all. The dialer gets reply as
	// its Peer's Hello, or ErrRejected with the text of err. Admit runs on a goroutine
	// of its own, several at once, and has PeerTimeout to answer. It may keep the
	// Peer, but operations on it wait until Admit has returned. It is not asked about
	// the dialers of a service, such as a stream or rpc: Secret guards those.
	Admit func(*Peer) (reply []byte, err error)
	// PeerTimeout is the silence after which a peer is given up. The default is 5 s.
	PeerTimeout time.Duration
	// Spin is how long a waiter polls, after the last traffic, before it sleeps.
	// The default is 200 µs. If negative, it never polls. While other threads keep
	// taking its core, a waiter blocks in the kernel and does not spin.
	Spin time.Duration
	// MaxPeers bounds the peers, of all services together. The default is 4,096.
	MaxPeers int
	// Budget bounds, in bytes, the memory that holds messages and packets.
	// The default is 256 MiB and the least 1 MiB. The rings of peers on this host
	// may take as much again.
	Budget int
	// Options are a back end's own, such as gni's cookie. An unknown one is an error.
	// Those of "auto" include:
	//
	//	shm         "off" declines shared memory
	//	shm_dir     a directory through which to share it with other network namespaces (default $XFAB_SHM_DIR)
	//	tcp_listen  a port, or "on" for Listen's, fixes the TCP port and takes sessions there too;
	//	            "off" declines TCP (default $XFAB_TCP_LISTEN)
	//	rails       further local addresses or interfaces for bulk, with commas between
	Options map[string]string
	// Logger is told of fallbacks, lost peers and held-up senders. If nil, nothing is
	// logged. Its handler runs on a goroutine of its own, and may call the endpoint.
	Logger *slog.Logger
}

// Limits are the bounds in force on an endpoint. What would pass one fails at
// once with ErrLimit.
type Limits struct {
	// MaxEager is the longest message that is sent without waiting for its receive.
	MaxEager int
	// MaxSize is the most bytes that one message, read or write moves.
	MaxSize int
	// MaxPieces is the most pieces in one operation.
	MaxPieces int
	// MaxHello is the most bytes in a hello or in Admit's reply.
	MaxHello int
	// MaxPeers bounds the peers of the endpoint and its services together.
	MaxPeers int
	// MaxRegions bounds the open regions.
	MaxRegions int
	// MaxQueued bounds a Queue's operations whose completions are yet to be taken.
	MaxQueued int
	// Budget bounds, in bytes, the memory that holds messages and packets.
	Budget int
	// PeerTimeout is the silence after which a peer is given up.
	PeerTimeout time.Duration
	// CoherentAtomics is whether peers' atomics are atomic with the owner's use of sync/atomic.
	CoherentAtomics bool
	// Encrypted is whether the data is encrypted under the Secret.
	Encrypted bool
}

// Backends lists the back ends linked into this program, as Config.Backend
// names them; "ofi" stands for every "ofi:PROVIDER". Whether one works on this
// host shows only when it is opened.
func Backends() []string {
	names := []string{"auto", "xdp", "udp", "shm", "tcp"}
	for _, family := range []string{"verbs", "gni", "ofi"} {
		if transport.Lookup(family) != nil {
			names = append(names, family)
		}
	}
	return names
}
