package region

// Prefetch starts to fetch the beginning of b into the cache. It never faults.
func Prefetch(b []byte) { prefetch(b[:min(len(b), 2<<10)]) }

//go:noescape
func prefetch(b []byte)
