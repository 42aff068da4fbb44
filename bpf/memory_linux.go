package bpf

import (
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

const (
	// MaxChunks is how many chunks of memory one owner can share with the program.
	MaxChunks = 16
	// ChunkUnit divides the size of every chunk. It is whole pages on any machine.
	ChunkUnit = 64 << 10
)

// NewChunk returns the descriptor of size bytes of locked, zeroed memory that
// any holder can map, and that Share accepts. It needs CAP_BPF.
func NewChunk(size int) (fd int, err error) {
	if size <= 0 || size%ChunkUnit != 0 || size > 1<<30 {
		return -1, fmt.Errorf("a chunk cannot have %d bytes: it takes a multiple of %d, up to 1 GiB", size, ChunkUnit)
	}
	m, err := ebpf.NewMap(&ebpf.MapSpec{
		Name: "xfab_chunk", Type: ebpf.Array, Flags: unix.BPF_F_MMAPABLE | unix.BPF_F_INNER_MAP,
		KeySize: 4, ValueSize: pageSize, MaxEntries: uint32(size / pageSize),
	})
	if err != nil {
		return -1, fmt.Errorf("make memory for the XDP program: %w", err)
	}
	defer m.Close()
	return unix.FcntlInt(uintptr(m.FD()), unix.F_DUPFD_CLOEXEC, 0)
}

// Share lets the program serve an owner's packets from a chunk. The kernel
// refuses any other descriptor. It takes milliseconds, as Unshare does.
func (p *Program) Share(owner uint32, index, chunk int) error {
	if index < 0 || index >= MaxChunks {
		return fmt.Errorf("there is no chunk %d: the limit is %d", index, MaxChunks)
	}
	if err := p.objects.Chunks.Put(xdpChunkKey{Owner: owner, Index: uint32(index)}, uint32(chunk)); err != nil {
		return fmt.Errorf("give memory to the XDP program: %w", err)
	}
	return nil
}

// Unshare lets go of an owner's ring and all of its chunks.
func (p *Program) Unshare(owner uint32) error {
	err := remove(p.objects.Rings, owner)
	for index := range uint32(MaxChunks) {
		err = errors.Join(err, remove(p.objects.Chunks, xdpChunkKey{Owner: owner, Index: index}))
	}
	return err
}

func remove(maps *ebpf.Map, key any) error {
	// Even a deletion that finds nothing may wait for the kernel's readers.
	err := maps.Lookup(key, new(uint32))
	if err == nil {
		err = maps.Delete(key)
	}
	if err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return fmt.Errorf("take memory from the program: %w", err)
	}
	return nil
}

// Try runs the program on a frame as if it had arrived on queue 0. It returns the
// XDP verdict and what the frame has become, and sends nothing.
func (p *Program) Try(frame []byte) (verdict uint32, after []byte, err error) {
	run := ebpf.RunOptions{Data: frame, DataOut: make([]byte, len(frame)+256)}
	verdict, err = p.objects.Xfab.Run(&run)
	return verdict, run.DataOut, err
}

func newCRCTable() *xdpCrcTable {
	t := new(xdpCrcTable)
	t.After[0] = *crc32.MakeTable(crc32.Castagnoli)
	for n := 1; n < len(t.After); n++ {
		for b, crc := range t.After[n-1] {
			t.After[n][b] = t.After[0][byte(crc)] ^ crc>>8
		}
	}
	return t
}
