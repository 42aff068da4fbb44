// Package secretfile reads the file that holds a protection domain's secret.
package secretfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"unicode/utf16"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

const maxSecretFile = 64 << 10

// Read reads the secret in a file, or for "-" in stdin.
func Read(path string, stdin io.Reader) ([]byte, error) {
	const remedy = "make one with 'head -c 32 /dev/urandom | base64 >FILE' and copy it to both sides"
	from := stdin
	if path != "-" {
		f, err := os.Open(path)
		if errors.Is(err, os.ErrNotExist) {
			return nil, fmt.Errorf("the secret file %q does not exist; %s", path, remedy)
		}
		if err != nil {
			return nil, fmt.Errorf("read the secret: %w; let this user read it", err)
		}
		defer f.Close()
		from = f
	}
	saved, err := io.ReadAll(io.LimitReader(from, maxSecretFile+1))
	if err != nil {
		return nil, fmt.Errorf("read the secret: %w; %s", err, remedy)
	}
	if len(saved) > maxSecretFile {
		return nil, fmt.Errorf("the secret file %q is longer than %d KiB; %s", path, maxSecretFile>>10, remedy)
	}
	secret := bareSecret(saved)
	if len(secret) == 0 {
		return nil, fmt.Errorf("the secret file %q is empty; %s", path, remedy)
	}
	return secret, nil
}

// bareSecret undoes what editors and shells do to text, so that one secret saved
// in two ways is still one secret. Of other bytes it drops only a final line end.
func bareSecret(saved []byte) []byte {
	text := saved
	if len(saved)%2 == 0 {
		if rest, ok := bytes.CutPrefix(saved, []byte{0xff, 0xfe}); ok {
			text = fromUTF16(rest, binary.LittleEndian)
		} else if rest, ok := bytes.CutPrefix(saved, []byte{0xfe, 0xff}); ok {
			text = fromUTF16(rest, binary.BigEndian)
		}
	}
	if !utf8.Valid(text) {
		return bytes.TrimRight(saved, "\r\n")
	}
	text = norm.NFC.Bytes(bytes.TrimLeft(text, "\ufeff"))
	lines := bytes.FieldsFunc(text, func(r rune) bool { return r == '\r' || r == '\n' })
	lines = trimEach(lines)
	return bytes.Join(lines, []byte("\n"))
}

// trimEach trims the space around each line, and drops those that are then empty.
func trimEach(lines [][]byte) (kept [][]byte) {
	for _, line := range lines {
		if line = bytes.TrimSpace(line); len(line) > 0 {
			kept = append(kept, line)
		}
	}
	return kept
}

func fromUTF16(b []byte, order binary.ByteOrder) []byte {
	units := make([]uint16, len(b)/2)
	for i := range units {
		units[i] = order.Uint16(b[2*i:])
	}
	return []byte(string(utf16.Decode(units)))
}
