//go:build !amd64

package region

// Prefetch does nothing on this processor.
func Prefetch([]byte) {}
