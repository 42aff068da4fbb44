package wire

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
)

// The lengths of the trailers.
const (
	ChecksumSize = 4
	TagSize      = 16
)

// AppendChecksum ends a packet with its CRC32C.
func AppendChecksum(packet []byte) []byte {
	return le.AppendUint32(packet, checksum(packet))
}

// Checked returns the body of a packet that ends with a checksum, if that is right.
func Checked(packet []byte) (body []byte, ok bool) {
	end := len(packet) - ChecksumSize
	if end < HeaderSize || checksum(packet[:end]) != le.Uint32(packet[end:]) {
		return nil, false
	}
	return packet[HeaderSize:end], true
}

// epochBits sets how many packets one key protects, which keeps AES-GCM well
// inside its usage limits. Both ends derive the key from the packet's number.
const epochBits = 24

// Protection protects the Data packets of one direction. A nil Protection uses
// checksums, and any other AES-256-GCM, with the Header as associated data.
type Protection struct {
	secret [32]byte
	// keys holds an even and an odd epoch, so that stragglers cost nothing.
	keys  [2]epochKey
	nonce [12]byte
}

type epochKey struct {
	epoch uint64
	aead  cipher.AEAD
}

// NewProtection takes the handshake's key for the direction.
func NewProtection(secret [32]byte) *Protection { return &Protection{secret: secret} }

// Overhead is the length of the trailer.
func (g *Protection) Overhead() int {
	if g == nil {
		return ChecksumSize
	}
	return TagSize
}

// Seal ends a packet in place, given room for Overhead. A number is sealed only once.
func (g *Protection) Seal(packet []byte, number uint64) []byte {
	if g == nil {
		return AppendChecksum(packet)
	}
	key := g.keyFor(number)
	g.keys[key.epoch%2] = key
	header := packet[:HeaderSize]
	body := packet[HeaderSize:]
	return packet[:HeaderSize+len(key.aead.Seal(body[:0], g.nonce[:], body, header))]
}

// SealWith is Seal of start with data appended, and returns the packet's length.
func (g *Protection) SealWith(start, data []byte, number uint64) int {
	if g != nil {
		return len(g.Seal(append(start, data...), number))
	}
	end := len(start) + len(data)
	le.PutUint32(start[end:end+ChecksumSize], fillAndSum(start[:end], data))
	return end + ChecksumSize
}

// Open checks a packet and returns its body, decrypted in place.
func (g *Protection) Open(packet []byte, number uint64) (body []byte, ok bool) {
	if g == nil {
		return Checked(packet)
	}
	key := g.keyFor(number)
	body = packet[HeaderSize:]
	body, err := key.aead.Open(body[:0], g.nonce[:], body, packet[:HeaderSize])
	if err != nil {
		return nil, false
	}
	g.keys[key.epoch%2] = key
	return body, true
}

// keyFor sets the nonce for a packet and returns its key.
func (g *Protection) keyFor(number uint64) epochKey {
	le.PutUint64(g.nonce[4:], number)
	epoch := number >> epochBits
	if key := g.keys[epoch%2]; key.epoch == epoch && key.aead != nil {
		return key
	}
	label := le.AppendUint64([]byte("xfab 2 packet key"), epoch)
	block := must(aes.NewCipher(must(hkdf.Expand(sha256.New, g.secret[:], string(label), 32))))
	return epochKey{epoch, must(cipher.NewGCM(block))}
}

// must is for calls that fail only on a wrong key length, which is fixed here.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
