package region

import (
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

const readWrite = unix.PROT_READ | unix.PROT_WRITE

// stillMapped keeps Go from reusing the pages of an Unmap that failed.
var stillMapped sync.Map

// Map maps size bytes of fd, a whole number of pages, for a program to hold slices
// of. The mapping lies over part of the Go heap, so that after Unmap the collector
// frees the addresses only once no slice is left. Keep the result until Unmap.
func Map(fd, size int) ([]byte, error) {
	page := unix.Getpagesize()
	room := make([]byte, size+page)
	mem := room[-uintptr(unsafe.Pointer(&room[0]))%uintptr(page):][:size:size]
	// A MAP_FIXED that fails may leave a hole in the heap, so map the file elsewhere and move it.
	elsewhere, err := unix.MmapPtr(fd, 0, nil, uintptr(size), readWrite, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	return mem, moveOver(mem, elsewhere)
}

// Unmap lets go of the file that Map mapped. mem stays usable, as ordinary memory
// with the same contents.
func Unmap(mem []byte) error {
	private, err := unix.MmapPtr(-1, 0, nil, uintptr(len(mem)), readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err == nil {
		copy(unsafe.Slice((*byte)(private), len(mem)), mem)
		err = moveOver(mem, private)
	}
	if err != nil {
		stillMapped.Store(&mem[0], nil)
	}
	return err
}

// moveOver puts the mapping at from in the place of mem, in one step.
func moveOver(mem []byte, from unsafe.Pointer) error {
	size := uintptr(len(mem))
	_, err := unix.MremapPtr(from, size, unsafe.Pointer(&mem[0]), size, unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED)
	if err != nil {
		_ = unix.MunmapPtr(from, size) // fails only for what is not mapped
	}
	return err
}
