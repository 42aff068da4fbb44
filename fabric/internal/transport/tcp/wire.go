package tcp

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

var le = binary.LittleEndian

const (
	magic = "xfab\x02"

	forPackets, forChunks = 1, 2

	macSize    = 16
	helloSize  = 20 + macSize
	answerSize = 16 + macSize
)

// sessionID names a session in a hello, and sessionKey proves the right to it.
type (
	sessionID  [8]byte
	sessionKey [32]byte
)

func (k *sessionKey) derive(purpose string, from []byte) (out sessionKey) {
	m := hmac.New(sha256.New, k[:])
	m.Write([]byte(purpose))
	m.Write(from)
	return sessionKey(m.Sum(nil))
}

// sign ends b with the MAC of what comes before that, and of context.
func (k *sessionKey) sign(b, context []byte) {
	end := len(b) - macSize
	mac := k.derive(string(context), b[:end])
	copy(b[end:], mac[:])
}

func (k *sessionKey) signed(b, context []byte) bool {
	want := append([]byte(nil), b...)
	k.sign(want, context)
	return hmac.Equal(b, want)
}

type hello [helloSize]byte

func newHello(purpose byte, id sessionID, number uint32) (h hello) {
	le.AppendUint32(append(append(append(h[:0], magic...), purpose, 0, 0), id[:]...), number)
	return h
}

// purpose is zero if this is no hello of our version.
func (h *hello) purpose() byte {
	if string(h[:len(magic)]) != magic {
		return 0
	}
	return h[len(magic)]
}

func (h *hello) session() sessionID { return sessionID(h[8:]) }
func (h *hello) number() uint32     { return le.Uint32(h[16:]) }

const (
	// A header is its fields, and then a tag or as many bytes of checksums.
	fieldsSize = 8 + 4 + 4 + 8 + 1 + transport.MaxChunkFrames
	headerSize = fieldsSize + tagSize
	tagSize    = 16
	noData     = 1 << 31
	// chunksPerKey keeps AES-GCM well inside its usage limits.
	chunksPerKey = 1 << 18
)

// header is what precedes a chunk's data, beside the fields of the chunk itself.
type header struct {
	missing bool
	sum     uint32
}

// protection guards the chunks of one direction: by checksums, or if it has a cipher by that.
type protection struct {
	key    sessionKey
	cipher cipher.AEAD
	// count is the number of the latest header.
	count uint64
	nonce [12]byte
}

func (g *protection) encrypt(key sessionKey) {
	block, _ := aes.NewCipher(key[:]) // Neither fails for a key of this length.
	g.cipher, _ = cipher.NewGCM(block)
	g.key = key
}

func (g *protection) next() {
	if g.count++; g.cipher != nil && g.count%chunksPerKey == 0 {
		g.encrypt(g.key.derive("next key", nil))
	}
}

// nonceFor returns the nonce of the latest chunk's header (0) or data (1).
func (g *protection) nonceFor(part byte) []byte {
	g.nonce[0] = part
	le.PutUint64(g.nonce[4:], g.count)
	return g.nonce[:]
}

// putHeader fills b for the chunk that next has begun.
func (g *protection) putHeader(b []byte, c *transport.Chunk, h header) {
	length := uint32(c.Length)
	if h.missing {
		length |= noData
	}
	b = le.AppendUint32(le.AppendUint32(le.AppendUint64(b[:0], c.Label), uint32(c.Offset)), length)
	b = append(append(le.AppendUint64(b, c.FramesEnd), byte(len(c.Frames))), c.Frames...)
	clear(b[len(b):fieldsSize])
	b = b[:fieldsSize]
	if g.cipher != nil {
		g.cipher.Seal(b[:0], g.nonceFor(0), b, nil)
		return
	}
	b = le.AppendUint64(le.AppendUint32(b, h.sum), g.count)
	le.AppendUint32(b, checksum(0, len(b), b))
}

// parseHeader begins the next chunk c, if b is its header. It overwrites b, and c points into that.
func (g *protection) parseHeader(b *[headerSize]byte, c *transport.Chunk) (h header, ok bool) {
	if g.next(); g.cipher != nil {
		_, err := g.cipher.Open(b[:0], g.nonceFor(0), b[:], nil)
		ok = err == nil
	} else {
		const end = headerSize - 4
		h.sum, ok = le.Uint32(b[fieldsSize:]), le.Uint64(b[fieldsSize+4:]) == g.count && le.Uint32(b[end:]) == checksum(0, end, b[:])
	}
	offset, length := le.Uint32(b[8:]), le.Uint32(b[12:])
	c.Label, c.Offset, c.Length, h.missing = le.Uint64(b[:]), int(offset), int(length&^noData), length&noData != 0
	c.FramesEnd, c.Frames = le.Uint64(b[16:]), b[25:][:min(b[24], transport.MaxChunkFrames)]
	return h, ok && offset <= 1<<30 && 0 < c.Length && c.Length <= transport.MaxChunk
}

// packetPrefix is the length of what precedes a packet.
const packetPrefix = 4

func appendPrefix(b []byte, length int) []byte {
	return le.AppendUint16(le.AppendUint16(b, uint16(length)), ^uint16(length))
}

// cutPacket splits the first packet off b. That is nil if it has not all come.
func cutPacket(b []byte) (packet, rest []byte, ok bool) {
	if len(b) < packetPrefix {
		return nil, b, true
	}
	length := int(le.Uint16(b))
	if le.Uint16(b[2:]) != ^uint16(length) || length == 0 || length > maxPacket {
		return nil, nil, false
	}
	if end := packetPrefix + length; end <= len(b) {
		return b[packetPrefix:end], b[end:], true
	}
	return nil, b, true
}

// maxPacket is the longest that package udp sends.
const maxPacket = 16000
