// Package rma holds the regions of memory that peers may reach, and the keys
// that let them. It does no I/O: package fabric makes regions and accesses them.
//
// Offsets count from the start of a region. Atomics work on little-endian
// 64-bit words at offsets that are multiples of 8.
package rma

import (
	"fmt"
	"strings"

	"github.com/xfab-io/xfab/internal/region"
)

// The ways in which an access is refused. Each fails one operation, which had no
// effect unless it is also in doubt, and leaves the peer usable. Test for them with errors.Is.
var (
	// ErrBadKey means a key that is zero, malformed, of another endpoint, or of a closed region.
	ErrBadKey = region.ErrBadKey
	// ErrDenied means that the region lacks the right that the operation needs, or
	// that its memory faulted.
	ErrDenied = region.ErrDenied
	// ErrRange means a range outside the region, or a misaligned atomic.
	ErrRange = region.ErrRange
)

// Access is the set of rights that a region grants to holders of its key.
type Access uint8

// The rights. Combine them with |.
const (
	Read   = Access(region.Read)   // peers may read
	Write  = Access(region.Write)  // peers may write
	Atomic = Access(region.Atomic) // peers may fetch-add and compare-swap

	everyRight = Read | Write | Atomic
)

// String lists the rights, as in "read|write", or is "none".
func (a Access) String() string {
	var names []string
	for bit, name := range []string{"read", "write", "atomic"} {
		if a&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	if unknown := a &^ everyRight; unknown != 0 {
		names = append(names, fmt.Sprintf("%#x", uint8(unknown)))
	}
	if names == nil {
		return "none"
	}
	return strings.Join(names, "|")
}

// Region is memory that is open to peers who hold its Key. An endpoint's
// Register and Alloc make one. Its methods are safe for concurrent use, and a
// nil or zero Region acts as an empty, closed one.
type Region region.Handle

// Bytes returns the region's memory. Memory from Alloc is freed when the region
// or its endpoint is closed: Bytes then returns nil. After the region's Close a
// later Alloc may reuse it, so it must not be used.
func (r *Region) Bytes() []byte {
	if r == nil {
		return nil
	}
	return (*region.Handle)(r).Bytes()
}

// Key returns the key to give to peers. Whoever holds it has the region's rights.
func (r *Region) Key() Key {
	if r == nil {
		return Key{}
	}
	return Key((*region.Handle)(r).Key())
}

// Close makes the key stale. Once it returns, no peer touches the memory.
// Closing again does nothing.
func (r *Region) Close() error {
	if r != nil {
		(*region.Handle)(r).Close()
	}
	return nil
}

// String describes the region without its secret.
func (r *Region) String() string { return r.Key().describe("rma.Region") }
