package wire

import (
	"bytes"
	"reflect"
	"testing"

	"github.com/xfab-io/xfab/internal/region"
)

func directSamples() map[string][]byte {
	const id = 0x1122334455667789
	ref := region.Ref{ID: 0x80100007, Token: [16]byte([]byte("sixteen bytes ok"))}
	read := Request{Kind: Read, Op: 0x303, Ref: ref, Offset: 32, Length: 61}
	swap := Request{Kind: CompareSwap, Op: 0x505, Ref: ref, Offset: 48, Length: 8, Operand: 2, Expect: 3}
	return map[string][]byte{
		"direct-read":    read.Append(nil, id, 0),
		"direct-swap":    swap.Append(nil, id, ToSocket),
		"direct-reply":   (&Reply{Op: 0x303, Data: []byte("data"), ByProgram: true}).Append(nil, id, 0),
		"direct-refusal": (&Reply{Op: 0x505, Verdict: region.Denied}).Append(nil, id, ToSocket),
	}
}

// FuzzDirect checks that what parses survives a round trip, and that no reply outgrows its request.
func FuzzDirect(f *testing.F) {
	for _, packet := range directSamples() {
		f.Add(packet)
	}
	f.Fuzz(func(t *testing.T, packet []byte) {
		var r, sameRequest Request
		request := bytes.Clone(packet)
		if len(request) >= DirectSize(0) {
			AppendChecksum(request[:directFields])
		}
		if r.Parse(request) == nil {
			reply := (&Reply{Data: make([]byte, r.Length)}).Append(nil, 1, 0)
			if sameRequest.Parse(r.Append(nil, 1, 0)) != nil || !reflect.DeepEqual(r, sameRequest) || len(reply) != len(request) {
				t.Errorf("%+v became %+v, with a reply of %d bytes", r, sameRequest, len(reply))
			}
		}
		var a, sameAnswer Reply
		if a.Parse(AppendChecksum(bytes.Clone(packet[:max(len(packet)-ChecksumSize, 0)]))) == nil {
			if sameAnswer.Parse(a.Append(nil, 1, 0)) != nil || !reflect.DeepEqual(a, sameAnswer) {
				t.Errorf("%+v became %+v", a, sameAnswer)
			}
		}
	})
}
