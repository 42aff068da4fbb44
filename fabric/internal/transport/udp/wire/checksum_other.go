//go:build !amd64

package wire

import "hash/crc32"

func checksum(p []byte) uint32 { return crc32.Checksum(p, castagnoli) }

// fillAndSum copies data to the end of p, and returns the checksum of p.
func fillAndSum(p, data []byte) uint32 {
	copy(p[len(p)-len(data):], data)
	return checksum(p)
}
