//go:build !linux

package fabric

func maxAlloc() uint64 { return fallbackMaxAlloc }
