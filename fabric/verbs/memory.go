//go:build verbs && linux && cgo

package verbs

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
	"github.com/xfab-io/xfab/internal/region"
)

// register is ibv_reg_mr, which is slow and never called under the endpoint's lock. Tests replace it.
var register = (*ibv.Domain).Register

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
	adapter *adapter
	memory  *ibv.Memory
	users   int // its region, and transfers
}

// pinTable finds a registration for a transfer's buffer.
//
// A registration holds pages, not addresses. Once Go's collector or munmap has
// given the pages back, the same address is other memory. So none is cached: it
// is used only while a region or a transfer holds its whole span.
type pinTable struct {
	regions   []*pin        // those worth finding, by start
	temporary map[span]*pin // made for transfers in flight
	closing   int           // given to the worker
}

func (t *pinTable) search(start uint64) int {
	i, _ := slices.BinarySearchFunc(t.regions, start, func(p *pin, start uint64) int { return cmp.Compare(p.start, start) })
	return i
}

// find returns a registration that covers s, for use until release, or nil.
func (t *pinTable) find(s span) *pin {
	p := t.temporary[s]
	// Among overlapping regions this may miss one, which only costs time.
	if i := t.search(s.start+1) - 1; i >= 0 && t.regions[i].end >= s.end && (t.regions[i].writable || !s.writable) {
		p = t.regions[i]
	}
	if p != nil {
		p.users++
	}
	return p
}

// pin registers mem, for use until release. It needs no lock.
func (a *adapter) pin(mem []byte, access ibv.Access) (*pin, error) {
	memory, err := register(a.domain, mem, access)
	if err != nil {
		return nil, explainRegister(len(mem), err)
	}
	return &pin{span: spanOf(mem, access&ibv.LocalWrite != 0), adapter: a, memory: memory, users: 1}, nil
}

// release ends a transfer's use of p.
func (p *pin) release() {
	if p.users--; p.users > 0 {
		return
	}
	a := p.adapter
	if a.pins.temporary[p.span] == p {
		delete(a.pins.temporary, p.span)
	}
	a.pins.closing++
	a.device.worker.Do(p.memory.Close, func() {
		a.pins.closing--
		a.wakeWaiters()
	})
}

// regionPins is a region's Device field: one registration for each adapter.
type regionPins []*pin

// access returns the device's flags for a region's rights.
func (a *adapter) access(rights region.Access) (access ibv.Access) {
	if rights&region.Read != 0 {
		access |= ibv.RemoteRead
	}
	if rights&region.Write != 0 {
		access |= ibv.RemoteWrite | ibv.LocalWrite
	}
	if rights&region.Atomic != 0 && a.can.Atomics {
		access |= ibv.RemoteAtomic | ibv.LocalWrite
	}
	return access
}

func (d *device) Pin(mem []byte, rights region.Access) (any, error) {
	if len(mem) == 0 {
		return nil, nil
	}
	var pins regionPins
	for _, a := range *d.working.Load() {
		p, err := a.pin(mem, a.access(rights))
		if errors.Is(err, transport.ErrLimit) { // transfers that have completed may still lock memory
			d.worker.Flush()
			p, err = a.pin(mem, a.access(rights))
		}
		if err != nil {
			d.Unpin(pins)
			return nil, err
		}
		pins = append(pins, p)
	}
	return pins, nil
}

func (d *device) Unpin(pinned any) {
	pins, _ := pinned.(regionPins)
	for _, p := range pins {
		p.memory.Close()
	}
}

func (d *device) Attach(r *region.Region) {
	for _, p := range r.Device.(regionPins) {
		p.adapter.pins.add(p)
	}
}

func (t *pinTable) add(p *pin) {
	if p.end-p.start > largeSize {
		t.regions = slices.Insert(t.regions, t.search(p.start+1), p)
	}
}

// Detach leaves a registration that transfers still use to the last of them.
func (d *device) Detach(r *region.Region) {
	r.Device = slices.DeleteFunc(r.Device.(regionPins), func(p *pin) bool {
		if t := &p.adapter.pins; len(r.Bytes) > largeSize {
			i := t.search(p.start)
			i += slices.Index(t.regions[i:], p)
			t.regions = slices.Delete(t.regions, i, i+1)
		}
		p.users--
		return p.users > 0
	})
}

// Grant gives every link of an adapter the same key, since Close shuts a peer out.
func (l *link) Grant(r *region.Region, done func(rdma.Grant, error)) {
	a := l.adapter
	if !l.granted {
		if err := l.setAccess(a.access(everyRight) &^ ibv.LocalWrite); err != nil {
			done(rdma.Grant{}, err)
			return
		}
	}
	pins, _ := r.Device.(regionPins)
	if i := slices.IndexFunc(pins, func(p *pin) bool { return p.adapter == a }); i >= 0 {
		done(pins[i].grant(), nil)
		return
	}
	// It is a message's source, or older than the first link through this adapter.
	var p *pin
	var err error
	a.device.worker.Do(func() { p, err = a.pin(r.Bytes, a.access(r.Access)) }, func() {
		if err != nil {
			done(rdma.Grant{}, err)
			return
		}
		pins, _ := r.Device.(regionPins)
		pins = append(pins, p)
		r.Device = pins
		a.pins.add(p)
		done(p.grant(), nil)
	})
}

func (p *pin) grant() rdma.Grant {
	return rdma.Grant{Key: rdma.Key{Base: p.start, Value: uint64(p.memory.RemoteKey)}}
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
