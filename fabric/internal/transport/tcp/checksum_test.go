package tcp

import (
	"bytes"
	"hash/crc32"
	"math/rand/v2"
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

func TestChecksumIsCRC32CAtEveryLength(t *testing.T) {
	data := make([]byte, 5000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	for n := 3; n < len(data)-64; n++ {
		if p, start := data[n%64:][:n], uint32(n*n); checksum(start, n, p[:n/3], p[n/3:]) != crc32.Update(start, castagnoli, p) {
			t.Fatalf("wrong for %d bytes", n)
		}
		p, room := data[n%64:][:n], make([]byte, n+8)
		if out, sum := appendSummed(room[:7], [][]byte{p[:n/3], p[n/3:]}); sum != crc32.Checksum(p, castagnoli) || !bytes.Equal(out[7:], p) || room[n+7] != 0 {
			t.Fatalf("the copy of %d bytes is wrong, or its sum", n)
		}
	}
}

func BenchmarkChecksum(b *testing.B) {
	chunk := make([]byte, transport.MaxChunk)
	for name, sum := range map[string]func(){
		"ours":  func() { checksum(0, len(chunk), chunk) },
		"crc32": func() { crc32.Update(0, castagnoli, chunk) },
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(chunk)))
			for b.Loop() {
				sum()
			}
		})
	}
}
