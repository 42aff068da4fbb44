//go:build !amd64

package tcp

func sumBlocks(sum uint32, _, _, _ []byte) (_ uint32, n int) { return sum, 0 }
