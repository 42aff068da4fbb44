//go:build !race

package shm

import "golang.org/x/sys/cpu"

// copyIn is copy, into a ring that has the room. A string instruction writes whole cache
// lines without first fetching them from the reader's cache. Go uses it on Intel only, and
// between two dies of an AMD processor it is three times as fast.
func copyIn(ring, data []byte) int {
	if len(data) < 2<<10 || !cpu.X86.HasERMS {
		return copy(ring, data)
	}
	moveString(&ring[:len(data)][0], &data[0], len(data))
	return len(data)
}

//go:noescape
func moveString(to, from *byte, n int)
