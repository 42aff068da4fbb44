package fabric

import (
	"strconv"

	"github.com/xfab-io/xfab/rma"
)

// OpKind says what an Op does.
type OpKind uint8

// The kinds of Op, each like the method of the same name, with the fields it reads.
const (
	OpSend        OpKind = iota + 1 // Peer, Tag, Data, Buf, Sync, Unordered
	OpRecv                          // Match, Buf
	OpClaim                         // Match
	OpWrite                         // Peer, Key, Offset, Buf
	OpWriteNotify                   // Peer, Key, Offset, Buf, and for the message Tag, Data, Msg
	OpRead                          // Peer, Key, Offset, Buf
	OpFetchAdd                      // Peer, Key, Offset, Operand
	OpCompareSwap                   // Peer, Key, Offset, Expect, Operand
	OpFlush                         // Peer
)

var opNames = [...]string{
	OpSend: "send", OpRecv: "recv", OpClaim: "claim", OpWrite: "write", OpWriteNotify: "write-notify",
	OpRead: "read", OpFetchAdd: "fetch-add", OpCompareSwap: "compare-swap", OpFlush: "flush",
}

// String returns a name such as "send" or "fetch-add".
func (k OpKind) String() string {
	if k == 0 || int(k) >= len(opNames) {
		return "OpKind(" + strconv.Itoa(int(k)) + ")"
	}
	return opNames[k]
}

// Op is an operation for a Queue. Post copies the Op and its list of Pieces, but the
// buffers belong to the endpoint until the operation's Completion has been taken.
type Op struct {
	Kind OpKind
	// Fence holds this operation, and those posted to Peer after it, until all
	// RMA posted to Peer before it has ended. Messages wait like that by default.
	Fence bool
	// Sync makes a send complete only once a receive has taken its message.
	Sync bool
	// Unordered lets a send leave while RMA posted to Peer before it is under way, so
	// it vouches for no write. It still follows the messages posted before it.
	Unordered bool
	// ID is the caller's own. It comes back in the Completion and names the
	// operation to Cancel. It need not be unique.
	ID uint64

	// Peer is the target of everything but OpRecv and OpClaim, which use Match.
	Peer  *Peer
	Match Match
	// Tag and Data reach the receiver in its Message. Data is not matched on.
	Tag, Data uint64
	// Buf is what is sent or written, or where to receive or read.
	Buf []byte
	// Pieces, if not nil, stands for Buf, Key and Offset. A send gathers their buffers and
	// a receive scatters into them, ignoring their keys. The message of an OpWriteNotify
	// follows all of them, and only if all were placed.
	Pieces []Piece
	// Msg is the message of an OpWriteNotify.
	Msg []byte

	// Key and Offset name the peer's memory.
	Key    rma.Key
	Offset int64
	// Operand is what OpFetchAdd adds, or what OpCompareSwap stores if it finds Expect.
	Operand, Expect uint64
}

// Completion is the outcome of an Op.
type Completion struct {
	// ID and Kind are the Op's.
	ID   uint64
	Kind OpKind
	// Message is what an OpRecv or OpClaim found.
	Message Message
	// Value is what an OpFetchAdd or OpCompareSwap found in the word.
	Value uint64
	// Err is nil or an *OpError.
	Err error
}
