package rpc

import (
	"encoding/binary"
	"time"
)

// A call's messages have its number as their tag, and start with a kind. The server
// answers every request exactly once, and the client receives every answer, even
// of a call that it has given up. So nothing is left to hold the peer's credit.

// MaxSize is the most bytes in a request or a reply.
const MaxSize = 64 << 20

const (
	greeting  = "rpc 1"
	maxMethod = 255
	// maxMessage is what the fabric sends without waiting for the receive.
	maxMessage = 16 << 10
	// closeTag marks a draining server's last message: what it has not answered has not run.
	closeTag = 0
	// bodyTag is set for the message that follows longReply.
	bodyTag = 1 << 63
	// ackTag is set for the answer to cancelCall: running or notRunning.
	ackTag = 1 << 62
)

// The kinds of message. The numbers in them are little-endian.
const (
	shortRequest byte = iota + 1 // 8 bytes of timeout or 0, the method's length, the method, the request
	longRequest                  // the same, with the key from which to read the request
	cancelCall

	shortReply // the reply
	longReply  // 8 bytes of length
	failed     // the text of the handler's error
	running
	notRunning // it has been answered, or its request was withdrawn on the way
	// The rest are refusals.
	noMethod
	overloaded
	draining
	unreadable
)

const requestHead = 10

var le = binary.LittleEndian

type request struct {
	long         bool
	timeout      time.Duration
	method, body []byte
}

func appendRequest(b []byte, kind byte, timeout time.Duration, method string, body []byte) []byte {
	b = append(le.AppendUint64(append(b, kind), uint64(timeout)), byte(len(method)))
	return append(append(b, method...), body...)
}

func parseRequest(b []byte) (r request, ok bool) {
	if len(b) < requestHead || b[0] != shortRequest && b[0] != longRequest {
		return r, false
	}
	end := requestHead + int(b[requestHead-1])
	if end > len(b) {
		return r, false
	}
	return request{b[0] == longRequest, time.Duration(le.Uint64(b[1:])), b[requestHead:end], b[end:]}, true
}
