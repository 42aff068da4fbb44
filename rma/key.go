package rma

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"io"
	"log/slog"
	"math"
	"strings"

	"github.com/xfab-io/xfab/internal/region"
)

// Key names a region and proves the right to reach it, by a random 128-bit
// token. It is small and comparable. Send it to a peer in its binary or text
// form; printing or logging it hides the token. The zero Key opens nothing.
type Key region.Key

// KeySize is the length of the binary form, as Key.Bytes returns it.
const KeySize = 30

const (
	keyVersion = 1
	textPrefix = "xfab-"
)

func (k Key) parts() (region.Ref, uint64, region.Access) { return (*region.Key)(&k).Parts() }

// Len returns the length of the region in bytes.
func (k Key) Len() int64 {
	_, length, _ := k.parts()
	return int64(length)
}

// Access returns the rights that the region grants.
func (k Key) Access() Access {
	_, _, access := k.parts()
	return Access(access)
}

// String describes the key without its token.
func (k Key) String() string { return k.describe("rma.Key") }

func (k Key) describe(what string) string {
	if k == (Key{}) {
		return what + "(zero)"
	}
	ref, length, access := k.parts()
	return fmt.Sprintf("%s(#%d, %d bytes, %v)", what, ref.ID, length, Access(access))
}

// Format prints String for every verb, so that none shows the token.
func (k Key) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, k.String()) }

// LogValue keeps the token out of log/slog, which would otherwise call MarshalText.
func (k Key) LogValue() slog.Value { return slog.StringValue(k.String()) }

// AppendBinary appends the key's binary form to b. It never fails.
func (k Key) AppendBinary(b []byte) ([]byte, error) {
	ref, length, access := k.parts()
	b = append(b, keyVersion, byte(access))
	b = binary.LittleEndian.AppendUint32(b, ref.ID)
	b = binary.LittleEndian.AppendUint64(b, length)
	return append(b, ref.Token[:]...), nil
}

// Bytes returns the binary form, to send to a peer: KeySize bytes, which include the token.
func (k Key) Bytes() []byte {
	b, _ := k.AppendBinary(make([]byte, 0, KeySize))
	return b
}

// ParseKey is the inverse of Key.Bytes. Its errors are ErrBadKey.
func ParseKey(b []byte) (Key, error) {
	var k Key
	err := k.UnmarshalBinary(b)
	return k, err
}

// MarshalBinary returns Bytes. It never fails.
func (k Key) MarshalBinary() ([]byte, error) { return k.Bytes(), nil }

// UnmarshalBinary is the inverse of MarshalBinary. Its errors are ErrBadKey,
// and leave k as it was.
func (k *Key) UnmarshalBinary(b []byte) error {
	switch {
	case len(b) > 0 && b[0] != keyVersion:
		return badKey("it has format version %d and this xfab reads version %d; check that it is a key, or upgrade", b[0], keyVersion)
	case len(b) != KeySize:
		return badKey("it has %d bytes instead of %d; pass exactly what was marshalled", len(b), KeySize)
	}
	ref := region.Ref{ID: binary.LittleEndian.Uint32(b[2:]), Token: [16]byte(b[14:])}
	length := binary.LittleEndian.Uint64(b[6:])
	if Access(b[1])&^everyRight != 0 || length > math.MaxInt64 {
		return badKey("its rights or its length are impossible; pass exactly what was marshalled")
	}
	*k = Key(region.NewKey(ref, length, region.Access(b[1])))
	return nil
}

// MarshalText returns "xfab-" and the binary form in hexadecimal, which
// includes the token. It never fails.
func (k Key) MarshalText() ([]byte, error) {
	b, err := k.MarshalBinary()
	return hex.AppendEncode([]byte(textPrefix), b), err
}

// UnmarshalText is the inverse of MarshalText. It accepts a key as it is pasted
// or saved: in either case, in quotes, and with white space anywhere. Its errors
// are ErrBadKey, and leave k as it was.
func (k *Key) UnmarshalText(text []byte) error {
	const byteOrderMark = "\ufeff"
	s := strings.ToLower(strings.Join(strings.Fields(string(text)), ""))
	s = strings.Trim(s, byteOrderMark+"\"'`")
	if strings.HasPrefix(s, "rma.key(") {
		return badKey("this is what String prints, which hides the token; use MarshalText")
	}
	digits, found := strings.CutPrefix(s, textPrefix)
	b, err := hex.DecodeString(digits)
	if !found || err != nil {
		return badKey("its text is not %q and %d hexadecimal digits; copy all of it", textPrefix, 2*KeySize)
	}
	return k.UnmarshalBinary(b)
}

func badKey(format string, args ...any) error {
	return fmt.Errorf("rma: %w: %s", ErrBadKey, fmt.Sprintf(format, args...))
}
