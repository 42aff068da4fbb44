package region

import (
	"runtime"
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
	_, mem, err := mapOverHeap(fd, size)
	return mem, err
}

func mapOverHeap(fd, size int) (room, mem []byte, err error) {
	page := unix.Getpagesize()
	room = make([]byte, size+page)
	room[0] = 0 // The kernel joins the parts of a mapping again only if it was written before it was split.
	mem = room[-uintptr(unsafe.Pointer(&room[0]))%uintptr(page):][:size:size]
	// A MAP_FIXED that fails may leave a hole in the heap, so map the file elsewhere and move it.
	elsewhere, err := unix.MmapPtr(fd, 0, nil, uintptr(size), readWrite, unix.MAP_SHARED)
	if err != nil {
		return nil, nil, err
	}
	return room, mem, moveOver(mem, elsewhere)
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

// MapUntilDetach is Map with a cheaper end than Unmap. detach, which needs fd open,
// makes mem a private copy of the file, page by page as it is written. The file is let
// go of, and collected is called, once no slice of mem is left.
func MapUntilDetach(fd, size int, collected func()) (mem []byte, detach func(), err error) {
	room, mem, err := mapOverHeap(fd, size)
	if err != nil {
		return nil, nil, err
	}
	offset := int(uintptr(unsafe.Pointer(&mem[0])) - uintptr(unsafe.Pointer(&room[0])))
	runtime.SetFinalizer(&room[0], func(first *byte) {
		if !blank(unsafe.Add(unsafe.Pointer(first), offset), size) {
			stillMapped.Store(first, nil)
		}
		collected()
	})
	return mem, func() {
		private, err := unix.MmapPtr(fd, 0, nil, uintptr(size), readWrite, unix.MAP_PRIVATE|unix.MAP_NORESERVE)
		if err != nil || moveOver(mem, private) != nil {
			_ = Unmap(mem) // There is no third way.
		}
	}, nil
}

// moveOver puts the mapping at from in the place of mem, in one step.
func moveOver(mem []byte, from unsafe.Pointer) error {
	size := uintptr(len(mem))
	// MremapPtr would make a pointer into the heap of the result, which ends a program built with -race.
	_, _, errno := unix.Syscall6(unix.SYS_MREMAP, uintptr(from), size, size, unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED, uintptr(unsafe.Pointer(&mem[0])), 0)
	if errno != 0 {
		_ = unix.MunmapPtr(from, size) // fails only for what is not mapped
		return errno
	}
	return nil
}
