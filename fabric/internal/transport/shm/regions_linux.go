package shm

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/region"
)

// Memory from Alloc that peers may read is a file of its own, and is never reused.
// Its last page holds only a word that is set when the region closes.

const (
	// maxFiles bounds a process's regions of that kind, counting closed ones until they are collected.
	maxFiles = 4096
	refSize  = 4 + 16
	// grantSize is that of the message which a region's file comes with: its ref and its length.
	grantSize = refSize + 8
)

var files atomic.Int32

func appendRef(b []byte, ref region.Ref) []byte {
	return append(le.AppendUint32(b, ref.ID), ref.Token[:]...)
}

func parseRef(b []byte) region.Ref { return region.Ref{ID: le.Uint32(b), Token: [16]byte(b[4:])} }

func regionFileSize(length int) int { return (length+pageSize-1)/pageSize*pageSize + pageSize }

func closedWord(file []byte) *atomic.Uint64 { return word(file[len(file)-pageSize:]) }

// allocation is memory from Alloc, with its last page.
type allocation struct {
	fd  int
	mem []byte
	// opened is set once it is a region.
	opened bool
}

// regions holds the allocations, by their first byte.
type regions struct {
	mu     sync.Mutex // never held for long
	all    map[*byte]*allocation
	logged atomic.Bool
}

// Alloc implements transport.Allocator. The XDP program's memory comes first, as it
// cannot be a file too, and other hosts have no other way past the process.
func (t *Transport) Alloc(size int, rights region.Access) (mem []byte, free func(), err error) {
	if mem, free, err = t.network.Alloc(size, rights); mem != nil || err != nil || rights&region.Read == 0 || t.here.wishes&declines != 0 {
		return mem, free, err
	}
	if mem, free, err = t.regions.alloc(size); err != nil && !t.regions.logged.Swap(true) {
		t.cfg.Logger.Info("xfab: the process, and not shared memory, will serve neighbours' reads of some regions", "size", size, "why", err)
	}
	return mem, free, nil
}

func (s *regions) alloc(size int) (mem []byte, free func(), err error) {
	a, detach := new(allocation), func() {}
	if a.fd, err = newFile("xfab-region", regionFileSize(size)); err != nil {
		return nil, nil, err
	}
	if files.Add(1) > maxFiles || !withinShare(a.fd, 1) {
		err = unix.EMFILE
	} else {
		a.mem, detach, err = region.MapUntilDetach(a.fd, regionFileSize(size), func() { files.Add(-1) })
	}
	if err != nil {
		files.Add(-1)
	} else {
		err = seal(a.fd)
	}
	if err != nil {
		closeFile(&a.fd)
		return nil, nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.all == nil {
		s.all = map[*byte]*allocation{}
	}
	s.all[&a.mem[0]] = a
	return a.mem[:size:size], func() {
		s.mu.Lock()
		delete(s.all, &a.mem[0])
		s.mu.Unlock()
		detach()
		closeFile(&a.fd)
	}, nil
}

// Register implements transport.Registrar. It has work only with the first region
// that is made of an allocation, which is Alloc's own.
func (t *Transport) Register(r *region.Region) error {
	if s := &t.regions; len(r.Bytes) > 0 {
		s.mu.Lock()
		defer s.mu.Unlock()
		if a := s.all[&r.Bytes[0]]; a != nil && !a.opened {
			a.opened, r.Device = true, a
			r.Ref.MarkMappable()
			return nil
		}
	}
	return t.network.Register(r)
}

// Deregister implements transport.Registrar.
func (t *Transport) Deregister(r *region.Region) bool {
	if a, ok := r.Device.(*allocation); ok {
		closedWord(a.mem).Store(1)
		return true
	}
	return t.network.Deregister(r)
}

func (s *regions) revokeAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, a := range s.all {
		closedWord(a.mem).Store(1)
	}
}

// grant sends the file of a region to a neighbour that has shown its key. One that
// gets none goes on reading by frames.
func (c *conn) grant(ref region.Ref) {
	if !c.admitted {
		return
	}
	if r := c.t.cfg.Regions.Find(&ref); r != nil {
		if a, ok := r.Device.(*allocation); ok {
			_ = send(c.socket, nil, le.AppendUint64(appendRef(nil, ref), uint64(len(r.Bytes))), a.fd)
		}
	}
}
