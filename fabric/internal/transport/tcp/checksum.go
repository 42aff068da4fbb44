package tcp

import "hash/crc32"

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksum is crc32.Update for CRC32C, over the first n bytes of the runs.
func checksum(sum uint32, n int, runs ...[]byte) uint32 {
	for i := 0; n > 0; i++ {
		run := runs[i][:min(n, len(runs[i]))]
		n -= len(run)
		sum, run = checksumBlocks(sum, run, runs[min(i+1, len(runs)-1)])
		sum = crc32.Update(sum, castagnoli, run)
	}
	return sum
}
