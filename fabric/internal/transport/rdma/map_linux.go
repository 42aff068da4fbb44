package rdma

import (
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// Map maps memory for a device's own buffers, which the collector need not know.
func Map(size int) (mem []byte, unmap func(), err error) {
	mem, err = unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, nil, transport.Faultf(transport.ErrLimit, "cannot map %d bytes: %v", size, err)
	}
	return mem, func() { _ = unix.Munmap(mem) }, nil // fails only for what is not mapped
}
