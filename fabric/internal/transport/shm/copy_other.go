//go:build linux && (!amd64 || race)

package shm

func copyIn(ring, data []byte) int { return copy(ring, data) }
