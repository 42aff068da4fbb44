// Package bulk tests long transfers over TCP under faults, through the public API. It exports
// nothing, and its tests need root and nft.
//
// Most put a relay in the way of a session's TCP connections. It resets them, swallows or holds
// their bytes, or flips one under a good TCP checksum, at a chosen place in a transfer. Unless
// GOMAXPROCS is set the tests run with 8, so that each session has several subflows.
package bulk
