//go:build verbs && linux && cgo

package verbs

import (
	"cmp"
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
	"github.com/xfab-io/xfab/internal/region"
)

// span is a range of addresses, and whether the device may write there.
type span struct {
	start, end uint64
	writable   bool
}

func spanOf(mem []byte, writable bool) span {
	return span{ibv.Address(mem), ibv.Address(mem) + uint64(len(mem)), writable}
}

// pin is one registration of the application's memory with one adapter.
type pin struct {
	span
	memory *ibv.Memory
	users  int // its region, and transfers
}

// pinTable finds a registration for a transfer's buffer.
//
// A registration holds pages, not addresses. Once Go's collector or munmap has
// given the pages back, the same address is other memory. So none is cached: it
// is used only while a region or a transfer vouches for its whole span.
type pinTable struct {
	regions []*pin        // those worth finding, by start
	brief   map[span]*pin // made for transfers in flight
}

func (t *pinTable) search(start uint64) int {
	i, _ := slices.BinarySearchFunc(t.regions, start, func(p *pin, start uint64) int { return cmp.Compare(p.start, start) })
	return i
}

// borrow returns a registration that covers mem until drop.
func (t *pinTable) borrow(domain *ibv.Domain, mem []byte, writable bool) (*pin, error) {
	s := spanOf(mem, writable)
	p := t.brief[s]
	// Among overlapping regions this may miss one, which only costs time.
	if i := t.search(s.start+1) - 1; i >= 0 && t.regions[i].end >= s.end && (t.regions[i].writable || !writable) {
		p = t.regions[i]
	}
	if p == nil {
		var access ibv.Access
		if writable {
			access = ibv.LocalWrite
		}
		memory, err := domain.Register(mem, access)
		if err != nil {
			return nil, explainRegister(len(mem), err)
		}
		p = &pin{span: s, memory: memory}
		if t.brief == nil {
			t.brief = map[span]*pin{}
		}
		t.brief[s] = p
	}
	p.users++
	return p, nil
}

func (t *pinTable) drop(p *pin) {
	if p.users--; p.users > 0 {
		return
	}
	p.memory.Close()
	if t.brief[p.span] == p {
		delete(t.brief, p.span)
	}
}

// regionPin is an element of a region's Device field.
type regionPin struct {
	adapter *adapter
	*pin
}

// pinRegion returns the adapter's registration of r, which it makes on first use.
func (a *adapter) pinRegion(r *region.Region) (*pin, error) {
	pins, _ := r.Device.([]regionPin)
	for _, p := range pins {
		if p.adapter == a {
			return p.pin, nil
		}
	}
	var access ibv.Access
	if r.Access&region.Read != 0 {
		access |= ibv.RemoteRead
	}
	if r.Access&region.Write != 0 {
		access |= ibv.RemoteWrite | ibv.LocalWrite
	}
	if r.Access&region.Atomic != 0 && a.can.Atomics {
		access |= ibv.RemoteAtomic | ibv.LocalWrite
	}
	memory, err := a.domain.Register(r.Bytes, access)
	if err != nil {
		return nil, explainRegister(len(r.Bytes), err)
	}
	p := &pin{span: spanOf(r.Bytes, access&ibv.LocalWrite != 0), memory: memory, users: 1}
	if len(r.Bytes) > largeSize {
		a.pins.regions = slices.Insert(a.pins.regions, a.pins.search(p.start+1), p)
	}
	pins = append(pins, regionPin{a, p})
	r.Device = pins
	return p, nil
}

func (d *device) Register(r *region.Region) error {
	for _, a := range d.adapters {
		if a.broken != nil {
			continue
		}
		if _, err := a.pinRegion(r); err != nil {
			d.Deregister(r)
			return err
		}
	}
	return nil
}

func (d *device) Deregister(r *region.Region) {
	pins, _ := r.Device.([]regionPin)
	for _, p := range pins {
		table := &p.adapter.pins
		if len(r.Bytes) > largeSize {
			i := table.search(p.start)
			i += slices.Index(table.regions[i:], p.pin)
			table.regions = slices.Delete(table.regions, i, i+1)
		}
		table.drop(p.pin)
		p.adapter.relieve()
	}
	r.Device = nil
}

// Grant gives every link of an adapter the same key, since Close shuts a peer out.
func (l *link) Grant(r *region.Region) (rdma.Key, error) {
	p, err := l.adapter.pinRegion(r)
	if err != nil {
		return rdma.Key{}, err
	}
	return rdma.Key{Base: p.start, Value: uint64(p.memory.RemoteKey)}, nil
}

func (l *link) Revoke(*region.Region) {}

// Alloc maps memory, which is page-aligned and which the collector need not know.
func (d *device) Alloc(size int) (mem []byte, free func(), err error) {
	if size == 0 {
		return []byte{}, func() {}, nil
	}
	if mem, err = mapMemory(size); err != nil {
		return nil, nil, err
	}
	return mem, func() { _ = unix.Munmap(mem) }, nil
}

func mapMemory(size int) ([]byte, error) {
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, explainMap(size, err)
	}
	return mem, nil
}

// lockLimit is how many bytes the process may register, or math.MaxInt.
func lockLimit() int {
	var capabilities [2]unix.CapUserData
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	if unix.Capget(&header, &capabilities[0]) == nil && capabilities[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 {
		return math.MaxInt
	}
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return math.MaxInt
	}
	return int(min(limit.Cur, math.MaxInt))
}
