//go:build !race || !linux

package region

import "sync/atomic"

const raceDetector = false

// storeSame faults unless p is writable, and loses no concurrent write.
func storeSame(p *uint32) { atomic.AddUint32(p, 0) }
