//go:build !amd64

package tcp

func copyAndSum(sum uint32, to, from, _ []byte) uint32 { return copyAndSumPlainly(sum, to, from) }
