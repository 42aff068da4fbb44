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
		return sumInThirds(p, nil, 0, 0, 0)
	}
	start := len(p) - 3*8*words
	return sumInThirds(p[:start], &p[start], words, shifts[2*words], shifts[words])
}

// fillAndSum copies data to the end of p, and returns the checksum of p. One pass does both.
func fillAndSum(p, data []byte) uint32 {
	words := len(data) / (3 * 8)
	if !haveInstructions || words < minStream || words > maxStream {
		copy(p[len(p)-len(data):], data)
		return checksum(p)
	}
	odd := len(data) - 3*8*words
	copy(p[len(p)-len(data):], data[:odd])
	return sumInThirds(p[:len(p)-3*8*words], &data[odd], words, shifts[2*words], shifts[words])
}

// sumInThirds sums start, and then three streams of so many words side by side.
// Unless they follow start already, it copies them there.
//
//go:noescape
func sumInThirds(start []byte, thirds *byte, words int, shiftFirst, shiftSecond uint32) uint32
