//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// ringBytes is the size of xfab's ring, and maxSlot the most payload in one slot.
	ringBytes, maxSlot = 256 << 10, 32 << 10
	// A direction is the count of slots that have been read, and then the slots.
	directionBytes = 4096 + ringBytes
)

// bareRing is a ring of equal slots each way, in a file that both sides map. The last
// word of a slot is its number. Unlike on the other bare links, payloads are copied in and out.
type bareRing struct {
	out, in              []byte
	size, slots          uint64
	sent, received, room uint64
	// The sides copy from and to each part of these in turn.
	source, sink []byte
	outbox       [small]byte
}

func openBareRing(_ context.Context, o task) (bareLink, error) {
	name := fmt.Sprintf("/dev/shm/xfab-compare-%d-%d", os.Getppid(), o.Server.Port())
	flags := os.O_RDWR | os.O_CREATE | os.O_EXCL
	if !o.Serve {
		flags = os.O_RDWR
		defer os.Remove(name)
	}
	f, err := os.OpenFile(name, flags, 0o600)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if err := f.Truncate(2 * directionBytes); err != nil {
		return nil, err
	}
	mem, err := unix.Mmap(int(f.Fd()), 0, 2*directionBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	size := uint64(payloadSize(o))
	b := &bareRing{out: mem[:directionBytes], in: mem[directionBytes:], size: size, slots: ringBytes / size, source: filled(o.Spec.Size), sink: filled(o.Spec.Size)}
	if o.Serve {
		b.out, b.in = b.in, b.out
	}
	for i := uint64(0); i < uint64(len(b.source)); i += size {
		putPing(b.source[i:], 0, 0)
	}
	return b, nil
}

func wordAt(b []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&b[0])) }

func (b *bareRing) slot(direction []byte, n uint64) (payload []byte, number *atomic.Uint64) {
	slot := direction[directionBytes-ringBytes+n&(b.slots-1)*b.size:]
	return slot[:b.size-8], wordAt(slot[b.size-8:])
}

func (b *bareRing) send(data []byte) {
	for b.sent >= b.room {
		b.room = wordAt(b.out).Load() + b.slots
	}
	payload, number := b.slot(b.out, b.sent)
	copy(payload, data)
	b.sent++
	number.Store(b.sent)
}

func (b *bareRing) ping(number, count uint64) error {
	putPing(b.outbox[:], number, count)
	b.send(b.outbox[:])
	return nil
}

func (b *bareRing) flood() error {
	for range window {
		b.send(b.source[b.sent*b.size&uint64(len(b.source)-1):])
	}
	return nil
}

func (b *bareRing) poll() (data int, ping []byte) {
	payload, number := b.slot(b.in, b.received)
	if number.Load() != b.received+1 {
		return 0, nil
	}
	to := b.sink[b.received*b.size&uint64(len(b.sink)-1):]
	copy(to, payload)
	if b.received++; b.received&(b.slots/8-1) == 0 {
		wordAt(b.in).Store(b.received)
	}
	if isPing(to) {
		return 0, to
	}
	return 1, nil
}

func serveNothing(ctx context.Context, _ task, ready func()) error {
	ready()
	<-ctx.Done()
	return nil
}

// driveCopy copies within the process, which is the least that a read can cost.
func driveCopy(_ context.Context, o task) (bench.Result, error) {
	result := bench.Result{Op: o.Spec.Op, Test: o.Spec.Test, Size: o.Spec.Size, Backend: "none", Path: o.Worker}
	from, to := filled(o.Spec.Size), filled(o.Spec.Size)
	start, copies := mono.Now(), int64(0)
	for ; mono.Now().Sub(start) < o.Spec.Duration; copies++ {
		copy(to, from)
	}
	result.SetRate(copies, mono.Now().Sub(start))
	return result, nil
}
