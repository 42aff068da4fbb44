package wire

import (
	"hash/crc32"
	"math/rand/v2"
	"testing"
)

func TestChecksumIsCRC32CAtEveryLength(t *testing.T) {
	data := make([]byte, 18000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	for n := range len(data) - 8 {
		if p := data[n%8:][:n]; checksum(p) != crc32.Checksum(p, castagnoli) {
			t.Fatalf("wrong for %d bytes", n)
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
