package tcp

import "hash/crc32"

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksum is crc32.Update for CRC32C.
func checksum(sum uint32, p []byte) uint32 {
	sum, p = checksumBlocks(sum, p)
	return crc32.Update(sum, castagnoli, p)
}
