package udp

import (
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/flynn/noise"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
)

// secretKeys are the keys derived from a protection domain's secret.
type secretKeys struct{ handshake, reset []byte }

// newSecretKeys derives the keys. An empty secret gives nil.
func newSecretKeys(secret []byte) (*secretKeys, error) {
	if len(secret) == 0 {
		return nil, nil
	}
	keys, err := hkdf.Key(sha256.New, secret, nil, "xfab 2 secret", 64)
	if err != nil {
		return nil, err
	}
	return &secretKeys{handshake: keys[:32], reset: keys[32:]}, nil
}

// keyPair is a session's key for each direction.
type keyPair struct{ send, receive [32]byte }

var suite = noise.NewCipherSuite(noise.DH25519, noise.CipherAESGCM, noise.HashSHA256)

// exchange is one end of the handshake's two messages, which carry Params: in
// the clear, or under a Secret by Noise_NNpsk0_25519_AESGCM_SHA256.
type exchange struct {
	noise *noise.HandshakeState
	// keys is set by the second message, under a Secret.
	keys *keyPair
}

func (t *Transport) newExchange(id wire.SessionID) (*exchange, error) {
	if t.secret == nil {
		return &exchange{}, nil
	}
	state, err := noise.NewHandshakeState(noise.Config{
		CipherSuite:  suite,
		Pattern:      noise.HandshakeNN,
		Initiator:    !id.Listener(),
		PresharedKey: t.secret.handshake,
		Prologue:     binary.LittleEndian.AppendUint64([]byte("xfab 2"), uint64(id|1)),
		Random:       t.entropy,
	})
	return &exchange{noise: state}, err
}

func (e *exchange) write(p wire.Params) ([]byte, error) {
	if e.noise == nil {
		return p.Append(nil), nil
	}
	message, fromDialer, fromListener, err := e.noise.WriteMessage(nil, p.Append(nil))
	if fromDialer != nil {
		e.keys = &keyPair{send: fromListener.UnsafeKey(), receive: fromDialer.UnsafeKey()}
	}
	return message, err
}

func (e *exchange) read(message []byte) (wire.Params, error) {
	if e.noise == nil {
		return wire.ParseParams(message)
	}
	payload, fromDialer, fromListener, err := e.noise.ReadMessage(nil, message)
	if err != nil {
		return wire.Params{}, err
	}
	if fromDialer != nil {
		e.keys = &keyPair{send: fromDialer.UnsafeKey(), receive: fromListener.UnsafeKey()}
	}
	return wire.ParseParams(payload)
}

// sealReset ends a Reset's header: with a checksum, or under a Secret with a MAC.
// That covers the sender's own address, so a reset from any other holder of the
// Secret is of no use against the session.
func (k *secretKeys) sealReset(header []byte, own netip.Addr, port uint16) []byte {
	if k == nil {
		return wire.AppendChecksum(header)
	}
	return append(header, mac(k.reset, wire.Params{Addr: own, Port: port}.Append(slices.Clone(header)))...)
}

// checkReset refuses a Reset from shortly before the session, which anybody who saw its Hello could get.
func (k *secretKeys) checkReset(h wire.Header, packet []byte, peer wire.Params) bool {
	const lately = 1 << 16
	return peer.Serial-h.Number-1 >= lately && hmac.Equal(packet, k.sealReset(packet[:wire.HeaderSize:wire.HeaderSize], peer.Addr, peer.Port))
}

// mac is HMAC-SHA256, cut to 128 bits.
func mac(key, message []byte) []byte {
	m := hmac.New(sha256.New, key)
	m.Write(message)
	return m.Sum(nil)[:16]
}

// params is what this end, reached at own, says of itself.
func (t *Transport) params(own netip.Addr) wire.Params {
	p := wire.Params{PeerTimeout: t.cfg.PeerTimeout, Addr: own, Port: t.port.Addr().Port(), Serial: t.serial, Locality: t.cfg.Locality}
	if t.strict {
		p.Features |= wire.NoGSO
	}
	return p
}
