package rdma

import (
	"bytes"
	"encoding/hex"
	"reflect"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

var (
	goldenRef    = region.Ref{ID: 0x04030201, Token: [16]byte{0: 0xaa, 15: 0xbb}}
	goldenRandom = [32]byte{0: 0xcc, 31: 0xdd}
	refHex       = "01020304aa" + strings.Repeat("00", 14) + "bb"
	randomHex    = "cc" + strings.Repeat("00", 30) + "dd"
)

// golden is version 2.
var golden = map[string]frame{
	"016869":                          {kind: kindMessage, body: []byte("hi")},
	"020188130000" + randomHex + "03": {kind: kindHello, rights: region.Read | region.Write, flags: flagSecret, timeoutMillis: 5000, random: goldenRandom},
	"030088130000" + randomHex + "00": {kind: kindChallenge, timeoutMillis: 5000, random: goldenRandom},
	"04" + randomHex:                  {kind: kindProof, random: goldenRandom},
	"05" + randomHex:                  {kind: kindWelcome, random: goldenRandom},
	"0604":                            {kind: kindRefuse, reason: refusedBadSecret},
	"07":                              {kind: kindKeepalive},
	"08" + refHex:                     {kind: kindAsk, ref: goldenRef},
	"0a" + refHex + "6e6f":            {kind: kindDeny, ref: goldenRef, body: []byte("no")},
	"0b" + refHex:                     {kind: kindRecall, ref: goldenRef},
	"0c" + refHex:                     {kind: kindReturn, ref: goldenRef},
	"0d":                              {kind: kindClose},
	"0e":                              {kind: kindCloseAck},
	"09" + refHex + "0010000000000000" + "0200000000000000" + "0300000000000000" + "05": {
		kind: kindGrant, ref: goldenRef, length: 4096, key: Key{Base: 2, Value: 3}, rights: region.Read | region.Atomic,
	},
	"0f": {kind: kindKeepaliveAck},
}

func TestGoldenFrames(t *testing.T) {
	for want, f := range golden {
		b := f.append(nil)
		back, err := parseFrame(b)
		if got := hex.EncodeToString(b); got != want || err != nil || !reflect.DeepEqual(back, f) {
			t.Errorf("%+v is %s, want %s; and back, %+v, %v", f, got, want, back, err)
		}
		if _, err := parseFrame(b[:len(b)-max(len(f.body), 1)]); err == nil && f.kind != kindDeny {
			t.Errorf("%s was taken without its end", want)
		}
	}
}

func TestGoldenProof(t *testing.T) {
	c := conn{e: &endpoint{cfg: transport.Config{Secret: []byte("secret")}}, transcript: []byte("transcript")}
	const want = "ee641a4c6769215d5527a315565a9e65d14f835f49b1321cd77adcc45fb71691" // from openssl dgst
	if got := c.proof(kindProof); hex.EncodeToString(got[:]) != want {
		t.Fatalf("got %x", got)
	}
}

// FuzzFrames gives two frames to a connection in the handshake and to one in use.
func FuzzFrames(f *testing.F) {
	for _, seed := range golden {
		f.Add(seed.append(nil), seed.append(nil))
	}
	f.Fuzz(func(t *testing.T, first, second []byte) {
		if parsed, err := parseFrame(first); err == nil && !bytes.HasPrefix(first, parsed.append(nil)) {
			t.Fatalf("%x is encoded again as %x", first, parsed.append(nil))
		}
		a, b, ab, _ := pair(t, 1)
		op := &transport.RMA{Verb: transport.FetchAdd, Ref: goldenRef}
		ab.Post(op)
		stranger, _ := b.Dial(a.addr, nil)
		b.stopped = true
		for _, l := range []Link{b.links[0], stranger} {
			l.Send(first, nil)
			l.Send(second, nil)
		}
		a.net.run(testTimeout + testTimeout/7)
		if !ab.ended || len(ab.completed) != 1 || op.Err == nil || len(a.e.conns) > 0 || len(a.accepted) > 0 {
			t.Fatalf("ended %v, %d completed, %d left, %d accepted", ab.ended, len(ab.completed), len(a.e.conns), len(a.accepted))
		}
	})
}
