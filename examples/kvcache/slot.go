package main

import (
	"encoding/binary"
	"hash/crc64"
)

// The table is an array of slots, and a key has one place in it. A slot holds a
// checksum, the lengths of its key and value, and then both.
//
// Nothing locks a slot against a remote read, which may therefore see parts of two
// entries. No back end promises the order in which it reads bytes, so a version
// number at each end would not reveal that. The checksum does.
const (
	// slotSize divides a page, so no slot crosses one, and a slot fits in one packet.
	slotSize = 256
	sumSize  = 8
	header   = sumSize + 2
	maxEntry = slotSize - header
)

type slot [slotSize]byte

var crcTable = crc64.MakeTable(crc64.ECMA)

// offsetOf returns where key belongs in a table of that many bytes.
func offsetOf(key string, tableSize int64) int64 {
	return int64(crc64.Checksum([]byte(key), crcTable)%uint64(tableSize/slotSize)) * slotSize
}

// pack returns the slot of an entry of at most maxEntry bytes.
func pack(key, value string) (s slot) {
	s[sumSize], s[sumSize+1] = byte(len(key)), byte(len(value))
	copy(s[header:], key+value)
	binary.LittleEndian.PutUint64(s[:], crc64.Checksum(s[sumSize:], crcTable))
	return s
}

// unpack returns the entry, unless the slot is torn.
func (s *slot) unpack() (key, value string, whole bool) {
	k, v := int(s[sumSize]), int(s[sumSize+1])
	if binary.LittleEndian.Uint64(s[:]) != crc64.Checksum(s[sumSize:], crcTable) || k+v > maxEntry {
		return "", "", false
	}
	return string(s[header:][:k]), string(s[header+k:][:v]), true
}
