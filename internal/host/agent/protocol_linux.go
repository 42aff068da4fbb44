package agent

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/xfab-io/xfab/xsk"
)

// A connection carries one request:
//
//	status     ->  a reply with Status
//	down       ->  a reply with Status, and the close once the program is detached
//	hand-over  ->  the same, but only from an embedded agent
//	claim      ->  for each queue a reply with Socket, then one with Status
//	chunk      ->  a reply with the descriptor of Size bytes of memory
//	share      ->  an empty reply, once the program has the chunk that it carries after the UDP socket
//
// A claim carries the UDP socket, and a reply with Socket the two descriptors
// of an xsk.Handle. If that reply says MapFirst, the client answers "mapped".
// The lease ends when either side closes. A reply with Error ends any exchange.
const (
	opStatus   = "status"
	opDown     = "down"
	opHandOver = "hand-over"
	opClaim    = "claim"
	opChunk    = "chunk"
	opShare    = "share"
	opMapped   = "mapped"
)

const (
	// protocolVersion changes when old clients cannot use a new agent or its program.
	protocolVersion = 1
	// patience bounds every exchange.
	patience = 10 * time.Second
)

// agentKind is the kind of socket name of an interface's agent.
func agentKind(ifindex int) string { return "agent/" + strconv.Itoa(ifindex) }

type request struct {
	Version int
	Op      string
	Queues  int `json:",omitempty"`
	Size    int `json:",omitempty"`
	Index   int `json:",omitempty"`
}

type reply struct {
	Error    string      `json:",omitempty"`
	Kind     string      `json:",omitempty"`
	Socket   *xsk.Config `json:",omitempty"`
	MapFirst bool        `json:",omitempty"`
	Status   *Status     `json:",omitempty"`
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
