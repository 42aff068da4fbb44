package wire

import (
	"hash/crc32"

	"golang.org/x/sys/cpu"
)

// The processor's CRC instruction is three times as fast on three streams as on
// one. Package crc32 splits only multiples of 504 bytes, and so takes twice as
// long over a packet as splitting all of it does.

const (
	// A stream is counted in 8-byte words. Joining shorter ones does not pay.
	minStream = 4
	maxStream = 700
)

var (
	haveInstructions = cpu.X86.HasSSE42 && cpu.X86.HasPCLMULQDQ
	// shifts[n] is x^(64n-33) modulo the polynomial, which moves a sum n words on.
	shifts = func() (k [2*maxStream + 1]uint32) {
		k[1] = 1
		for n := 2; n < len(k); n++ {
			k[n] = ^crc32.Update(^k[n-1], castagnoli, make([]byte, 8))
		}
		return k
	}()
)

func checksum(p []byte) uint32 {
	words := len(p) / (3 * 8)
	switch {
	case !haveInstructions || words > maxStream:
		return crc32.Checksum(p, castagnoli)
	case words < minStream:
		words = 0
	}
	return sumInThirds(p, words, shifts[2*words], shifts[words])
}

// sumInThirds sums three streams of so many words side by side, and then the rest of p.
//
//go:noescape
func sumInThirds(p []byte, words int, shiftFirst, shiftSecond uint32) uint32
