//go:build !amd64

package tcp

func checksumBlocks(sum uint32, p, _ []byte) (_ uint32, rest []byte) { return sum, p }
