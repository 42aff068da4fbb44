package wire

import (
	"bytes"
	"hash/crc32"
	"math/rand/v2"
	"testing"
)

func TestChecksumIsCRC32CAtEveryLength(t *testing.T) {
	data, room := make([]byte, 18000), make([]byte, 18000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	for n := range len(data) - 8 {
		if p := data[n%8:][:n]; checksum(p) != crc32.Checksum(p, castagnoli) {
			t.Fatalf("wrong for %d bytes", n)
		}
		p, start := data[n%8:][:n], min(n, n%61)
		filled := append(append(room[:0], p[:start]...), make([]byte, n-start+1)...)
		if fillAndSum(filled[:n], p[start:]) != checksum(p) || !bytes.Equal(filled[:n], p) || filled[n] != 0 {
			t.Fatalf("wrong when %d of %d bytes are copied", n-start, n)
		}
	}
}

func BenchmarkChecksum(b *testing.B) {
	packet := make([]byte, 1468)
	b.Run("ours", func(b *testing.B) {
		for b.Loop() {
			checksum(packet)
		}
	})
	b.Run("crc32", func(b *testing.B) {
		for b.Loop() {
			crc32.Checksum(packet, castagnoli)
		}
	})
}
