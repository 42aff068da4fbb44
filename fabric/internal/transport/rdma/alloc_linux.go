package rdma

import (
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// Mapper gives a Device its Alloc.
type Mapper struct{}

// Alloc maps memory, which is page-aligned and which the collector need not know. It needs no lock.
func (Mapper) Alloc(size int) (mem []byte, free func(), err error) {
	mem, err = unix.Mmap(-1, 0, max(size, 1), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, nil, transport.Faultf(transport.ErrLimit, "cannot map %d bytes: %v", size, err)
	}
	whole := mem
	return mem[:size:size], func() { _ = unix.Munmap(whole) }, nil // fails only for what is not mapped
}
