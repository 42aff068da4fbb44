package tcp

import "hash/crc32"

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(sum uint32, p []byte) uint32 { return crc32.Update(sum, castagnoli, p) }
