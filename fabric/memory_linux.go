package fabric

import "golang.org/x/sys/unix"

// maxAlloc is the host's memory and swap. Go ends a program that asks for more.
func maxAlloc() uint64 {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) != nil {
		return fallbackMaxAlloc
	}
	return (uint64(info.Totalram) + uint64(info.Totalswap)) * uint64(info.Unit) //nolint:unconvert // they have 32 bits on some machines
}
