package agent

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/xfab-io/xfab/xsk"
)

// A connection carries one request. The first three are taken in any version, so that
// a new xfab can end an old agent. The others follow a "hello", which is answered with
// the agent's Version: no descriptor is left with an agent that is stopped or too old.
//
//	status     ->  a reply with Status
//	down       ->  a reply with Status, and the close once the program is detached
//	hand-over  ->  the same, but only from an embedded agent
//	claim      ->  for each queue a reply with Socket, then one with Grant and any ring
//	chunk      ->  a reply with the descriptor of Size bytes of memory
//	table      ->  the same, for a session table
//	share      ->  an empty reply, once the program has the chunk that it carries after the UDP socket
//
// A claim carries the UDP socket, and a reply with Socket the two descriptors
// of an xsk.Handle. If that reply says MapFirst, the client answers "mapped".
// The agent then sends a byte every heartbeatInterval, and the lease ends when those
// cease or either side closes. A reply with Error ends any exchange.
//
// A hello that carries the client's own end of the connection asks for unixsock's Vouch.
const (
	opHello    = "hello"
	opStatus   = "status"
	opDown     = "down"
	opHandOver = "hand-over"
	opClaim    = "claim"
	opChunk    = "chunk"
	opTable    = "table"
	opShare    = "share"
	opMapped   = "mapped"
)

const (
	// protocolVersion changes when old clients cannot use a new agent or its program.
	protocolVersion = 2
	// helloTimeout bounds the wait for the answer to a hello, which takes no work.
	helloTimeout = time.Second
	// exchangeTimeout bounds every other wait for a message.
	exchangeTimeout = 10 * time.Second
	// heartbeatInterval is how often the agent checks what raises no notice, and says so.
	heartbeatInterval = 500 * time.Millisecond
	// heartbeatTimeout is how long a client bypasses the kernel with nobody watching its rules.
	heartbeatTimeout = 3 * time.Second
)

// agentKind is the kind of socket name of an interface's agent.
func agentKind(ifindex int) string { return "agent/" + strconv.Itoa(ifindex) }

type request struct {
	Version   int
	Op        string
	Queues    int  `json:",omitempty"`
	NeedQueue bool `json:",omitempty"`
	Size      int  `json:",omitempty"`
	Index     int  `json:",omitempty"`
}

type reply struct {
	Version  int         `json:",omitempty"`
	Grant    *grant      `json:",omitempty"`
	Error    string      `json:",omitempty"`
	Kind     string      `json:",omitempty"`
	Socket   *xsk.Config `json:",omitempty"`
	MapFirst bool        `json:",omitempty"`
	Status   *Status     `json:",omitempty"`
}

// grant completes a claim.
type grant struct {
	Mode   string
	Queues int
	// Ring is the size of the ring whose descriptor comes along, or zero.
	Ring int
	// Shortfall is as in Lease.
	Shortfall reply
	Rules     rules
}

// Mismatch says how to upgrade, if the agent that Query found speaks another protocol than this program.
func (s Status) Mismatch() error {
	if s.version == 0 || s.version == protocolVersion {
		return nil
	}
	return versionMismatch(s.Interface, s.version, protocolVersion)
}

func versionMismatch(iface string, agent, client int) error {
	step := fmt.Sprintf("run 'sudo xfab down %s' and 'sudo xfab up %s' with the newer xfab", iface, iface)
	if client < agent {
		step = "rebuild the program with the agent's release of xfab"
	}
	return refuse(ErrUnsupported, "the agent of %s speaks version %d of its protocol, and this program version %d: %s", iface, agent, client, step)
}

var kinds = []error{ErrNoAgent, ErrBusy, ErrDenied, ErrUnsupported}

func failure(err error) reply {
	r := reply{Error: err.Error()}
	for _, kind := range kinds {
		if errors.Is(err, kind) {
			r.Kind = kind.Error()
		}
	}
	return r
}

func (r reply) err() error {
	if r.Error == "" {
		return nil
	}
	for _, kind := range kinds {
		if r.Kind == kind.Error() {
			return refuse(kind, "%s", r.Error)
		}
	}
	return fmt.Errorf("the agent: %s", r.Error)
}

var errSenseless = errors.New("the agent's answer makes no sense: restart it with this version of xfab")
