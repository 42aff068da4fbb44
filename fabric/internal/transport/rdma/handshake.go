package rdma

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
)

// The handshake is Hello, Challenge, Proof, Welcome. Each of the last two is an
// HMAC-SHA-256, under the Secret, of the first two. The dialer goes first, so
// that a stranger who dials learns nothing against which to try guesses.

// refusal is why a listener turned a dialer down. The values are on the wire.
type refusal uint8

const (
	refusedNeedSecret refusal = 2
	refusedNoSecret   refusal = 3
	refusedBadSecret  refusal = 4
)

func (c *conn) sendHello() {
	c.state = awaitChallenge
	c.sendNonce(kindHello)
}

func (c *conn) sendNonce(k kind) {
	f := frame{kind: k, timeoutMillis: millis(c.e.cfg.PeerTimeout), rights: c.e.limits.Offloaded}
	if len(c.e.cfg.Secret) > 0 {
		f.flags = flagSecret
	}
	_, _ = rand.Read(f.random[:]) // never fails
	c.transcript = f.append(c.transcript)
	c.control(&f)
}

// handshake takes the frame f, whose bytes are raw, on a connection that is not open yet.
func (c *conn) handshake(f *frame, raw []byte) {
	switch {
	case c.state == refusing:
	case c.state == awaitHello && f.kind == kindHello:
		if reason := c.checkHello(f); reason != 0 {
			c.refuse(reason)
			return
		}
		c.record(f, raw)
		c.state = awaitProof
		c.sendNonce(kindChallenge)
	case c.state == awaitChallenge && f.kind == kindChallenge:
		c.record(f, raw)
		c.state = awaitWelcome
		c.control(&frame{kind: kindProof, random: c.proof(kindProof)})
	case c.state == awaitProof && f.kind == kindProof:
		if !c.proves(f) {
			c.refuse(refusedBadSecret)
			return
		}
		c.control(&frame{kind: kindWelcome, random: c.proof(kindWelcome)})
		c.establish()
		c.ev = c.e.cfg.Accept(c)
	case c.state == awaitWelcome && f.kind == kindWelcome:
		if !c.proves(f) {
			c.cut(c.refusedFault(refusedBadSecret))
			return
		}
		c.establish()
		c.ev.Connected()
		c.raiseWritable()
	case c.state < awaitHello && f.kind == kindRefuse:
		c.cut(c.refusedFault(f.reason))
	default:
		c.violated("a frame out of turn in the handshake")
	}
}

func (c *conn) checkHello(hello *frame) refusal {
	ours, theirs := len(c.e.cfg.Secret) > 0, hello.flags&flagSecret != 0
	switch {
	case ours && !theirs:
		return refusedNeedSecret
	case theirs && !ours:
		return refusedNoSecret
	}
	return 0
}

func (c *conn) record(f *frame, raw []byte) {
	c.transcript, c.offloaded = append(c.transcript, raw...), f.rights
	c.setPeerTimeout(time.Duration(f.timeoutMillis) * time.Millisecond)
}

func (c *conn) establish() { c.state, c.deadline, c.transcript = open, mono.Never, nil }

// proof returns the MAC for a Proof or a Welcome. Neither passes for the other.
func (c *conn) proof(k kind) [sha256.Size]byte {
	mac := hmac.New(sha256.New, c.e.cfg.Secret)
	mac.Write(append([]byte("xfab hardware handshake"), byte(k)))
	mac.Write(c.transcript)
	return [sha256.Size]byte(mac.Sum(nil))
}

func (c *conn) proves(f *frame) bool {
	want := c.proof(f.kind)
	return hmac.Equal(want[:], f.random[:])
}

func (c *conn) refuse(reason refusal) {
	c.state = refusing
	c.control(&frame{kind: kindRefuse, reason: reason})
}

func (c *conn) refusedFault(reason refusal) error {
	peer := c.link.Info().Remote
	switch reason {
	case refusedNeedSecret:
		return transport.Faultf(transport.ErrAuth, "%v requires a Secret and this side has none", peer).Try("give both sides the same Secret")
	case refusedNoSecret:
		return transport.Faultf(transport.ErrAuth, "%v has no Secret and this side has one", peer).Try("give both sides the same Secret")
	case refusedBadSecret:
		return transport.Faultf(transport.ErrAuth, "%v has a different Secret", peer).Try("give both sides the same Secret")
	}
	return transport.Faultf(transport.ErrRefused, "%v refused for a reason newer than this version of xfab (code %d)", peer, reason)
}

// OtherVersion is the error for a peer that speaks another Version.
func OtherVersion(peer netip.AddrPort, theirs byte) error {
	return transport.Faultf(transport.ErrRefused, "%v speaks version %d of the protocol, and this side version %d", peer, theirs, Version).
		Try("upgrade xfab on the older side")
}
