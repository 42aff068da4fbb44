//go:build provider

package main

// libfabric's keys have 64 bits, which the program may choose, and xfab's have 30
// bytes. So each side lists its regions in a directory that is itself a region. A
// peer reads one bucket of it the first time it uses a key, and the owner's
// program takes no part.

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"hash/crc32"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

// An entry of the directory is the 64-bit key, the address of the region's first
// byte, xfab's key, and a checksum that shows an empty or half-written entry.
const (
	entryBase = 8
	entryKey  = 16
	entrySum  = entryKey + rma.KeySize
	entrySize = entrySum + 4

	bucketBits = 11
	bucketSize = 32 * entrySize // four times the mean load at maxRegions
)

func bucketOffset(key uint64) int {
	const goldenRatio = 0x9e3779b97f4a7c15
	return int(key*goldenRatio>>(64-bucketBits)) * bucketSize
}

func intact(entry []byte) bool {
	return crc32.ChecksumIEEE(entry[:entrySum]) == binary.LittleEndian.Uint32(entry[entrySum:])
}

func random64() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // never fails
	return binary.LittleEndian.Uint64(b[:])
}

// A region is memory that the program has registered with a domain.
type region struct {
	domain *domain
	key    uint64
	buf    []byte
	access rma.Access // 0 if it is only for local use, which needs nothing
}

func (d *domain) register(buf []byte, access, key uint64) (*region, error) {
	r := &region{domain: d, key: key, buf: buf}
	if access&fiRemoteRead != 0 {
		r.access |= rma.Read
	}
	if access&fiRemoteWrite != 0 {
		r.access |= rma.Write
	}
	if r.access == rma.Read|rma.Write && addressOf(buf)%8 == 0 {
		r.access |= rma.Atomic
	}
	if d.ownKeys {
		r.key = random64() >> 1 // never FI_KEY_NOTAVAIL
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	if r.access != 0 {
		if d.regions[r.key] != nil {
			return nil, refuse(eNoKey, "key %#x is in use; request another", r.key)
		}
		if len(d.regions) == maxRegions {
			return nil, refuse(eNoSpace, "a domain holds %d regions with remote access; close some", maxRegions)
		}
		for _, c := range d.channels {
			if err := c.directory.add(r); err != nil {
				r.withdraw()
				return nil, err
			}
		}
		d.regions[r.key] = r
	}
	d.users.Add(1)
	return r, nil
}

func (r *region) withdraw() {
	for _, c := range r.domain.channels {
		c.directory.remove(r)
	}
}

func (r *region) close() error {
	d := r.domain
	d.mu.Lock()
	defer d.mu.Unlock()
	if r.access != 0 {
		r.withdraw()
		delete(d.regions, r.key)
	}
	d.users.Add(-1)
	return nil
}

// A directory opens a domain's regions to the peers of one host. A nil one opens none.
type directory struct {
	host   *host
	table  *rma.Region
	listed map[*region]listing
}

type listing struct {
	region *rma.Region
	entry  []byte
}

func newDirectory(h *host, regions map[uint64]*region) (*directory, error) {
	table, err := h.Register(make([]byte, bucketSize<<bucketBits), rma.Read)
	if err != nil {
		return nil, err
	}
	dir := &directory{host: h, table: table, listed: map[*region]listing{}}
	for _, r := range regions {
		if err := dir.add(r); err != nil {
			dir.close()
			return nil, err
		}
	}
	return dir, nil
}

func (dir *directory) add(r *region) error {
	if dir == nil {
		return nil
	}
	bucket := dir.table.Bytes()[bucketOffset(r.key):][:bucketSize]
	for len(bucket) > 0 && intact(bucket) {
		bucket = bucket[entrySize:]
	}
	if len(bucket) == 0 {
		return refuse(eNoKey, "too many keys collide with %#x; request another", r.key)
	}
	opened, err := dir.host.Register(r.buf, r.access)
	if err != nil {
		return err
	}
	var base uint64
	if r.domain.virtual {
		base = addressOf(r.buf)
	}
	entry := binary.LittleEndian.AppendUint64(bucket[:0], r.key)
	entry = binary.LittleEndian.AppendUint64(entry, base)
	entry, _ = opened.Key().AppendBinary(entry)
	dir.listed[r] = listing{opened, binary.LittleEndian.AppendUint32(entry, crc32.ChecksumIEEE(entry))}
	return nil
}

func (dir *directory) remove(r *region) {
	if dir != nil {
		l := dir.listed[r]
		clear(l.entry)
		l.region.Close()
		delete(dir.listed, r)
	}
}

func (dir *directory) close() {
	if dir != nil {
		for r := range dir.listed {
			dir.remove(r)
		}
		dir.table.Close()
	}
}

// A remoteKey is what a peer's directory says of a 64-bit key.
type remoteKey struct {
	key  rma.Key
	base uint64
}

// readDirectory looks a key up. It waits for the network.
func readDirectory(p *fabric.Peer, directory rma.Key, key uint64) (found remoteKey, err error) {
	if directory == (rma.Key{}) {
		return found, refuse(eNotSupported, "%v serves no RMA; open its endpoint with FI_RMA or FI_ATOMIC", p)
	}
	bucket := make([]byte, bucketSize)
	if err := p.Read(context.Background(), directory, int64(bucketOffset(key)), bucket); err != nil {
		return found, err
	}
	for entry := bucket; len(entry) > 0; entry = entry[entrySize:] {
		if binary.LittleEndian.Uint64(entry) == key && intact(entry) {
			found.base = binary.LittleEndian.Uint64(entry[entryBase:])
			err := found.key.UnmarshalBinary(entry[entryKey:entrySum])
			return found, err
		}
	}
	return found, refuse(eKeyRejected, "%v has no region with remote access under this key; it is wrong, or its region was closed", p)
}

// lookUp fetches the key for the first operation of the backlog, and moves on.
func (r *route) lookUp(key uint64) {
	peer, directory := r.peer, r.remote.directory
	r.lookingUp = true
	go func() {
		found, err := readDirectory(peer, directory, key)
		e := r.endpoint
		e.domain.mu.Lock()
		defer e.domain.mu.Unlock()
		r.lookingUp = false
		switch {
		case r.peer != peer:
		case err == nil:
			if r.keys == nil || len(r.keys) >= 2*maxRegions {
				r.keys = map[uint64]remoteKey{}
			}
			r.keys[key] = found
		case len(r.backlog) > 0 && r.backlog[0].needsKey() && r.backlog[0].key == key:
			r.backlog[0].fail(err)
			r.backlog = r.backlog[1:]
		}
		r.advance()
	}()
}

// retryStale queues a refused access once more, in case its key has been closed and
// registered again since it was looked up. A refused access has had no effect.
func (o *operation) retryStale() bool {
	refused := errors.Is(o.err, rma.ErrBadKey) || errors.Is(o.err, rma.ErrRange) || errors.Is(o.err, rma.ErrDenied)
	r := o.route
	if !refused || errors.Is(o.err, fabric.ErrInDoubt) || o.retried || r.peer != o.op.Peer || o.endpoint.closed {
		return false
	}
	if r.keys[o.key].key == o.op.Key {
		delete(r.keys, o.key)
	}
	o.retried, o.err = true, nil
	r.backlog = append(r.backlog, o)
	r.advance()
	return true
}
