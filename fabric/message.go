package fabric

// AnyTag as Match.Ignore ignores the whole tag: Match{Ignore: AnyTag} takes anything.
const AnyTag = ^uint64(0)

// Match selects messages. The zero Match takes tag 0 from any peer.
type Match struct {
	// From is the sender, or nil for any.
	From *Peer
	// Tag must equal the message's tag in every bit that is not set in Ignore.
	Tag, Ignore uint64

	claim uint64
}

// Message describes a message.
type Message struct {
	// From is the sender. It takes replies and RMA.
	From *Peer
	// Tag is the sender's tag, and Data the sender's Op.Data or 0.
	Tag, Data uint64
	// Len is the length as sent, even if the receive buffer was shorter.
	Len int

	claim uint64
}

// Match returns what receives this message. For a message from Claim it takes
// that very message, once; otherwise the first with the same sender and tag.
func (m Message) Match() Match { return Match{From: m.From, Tag: m.Tag, claim: m.claim} }
