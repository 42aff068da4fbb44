package tcp

import "hash/crc32"

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksum is crc32.Update for CRC32C, over the first n bytes of the runs.
func checksum(sum uint32, n int, runs ...[]byte) uint32 {
	for i := 0; n > 0; i++ {
		run := runs[i][:min(n, len(runs[i]))]
		sum, n = copyAndSum(sum, run, run, runs[min(i+1, len(runs)-1)]), n-len(run)
	}
	return sum
}

// appendSummed appends the runs to out, which has the room, and returns their checksum.
func appendSummed(out []byte, runs [][]byte) (_ []byte, sum uint32) {
	for i, run := range runs {
		sum = copyAndSum(sum, out[len(out):][:len(run)], run, runs[min(i+1, len(runs)-1)])
		out = out[:len(out)+len(run)]
	}
	return out, sum
}

// copyAndSumPlainly adds from to the sum, and copies it unless to is the same memory.
func copyAndSumPlainly(sum uint32, to, from []byte) uint32 {
	if len(from) == 0 {
		return sum
	}
	if &to[0] != &from[0] {
		copy(to, from)
	}
	return crc32.Update(sum, castagnoli, to)
}
