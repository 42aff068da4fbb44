//go:build provider

// Package directory turns libfabric's keys into xfab's.
//
// libfabric's keys have 64 bits, which the program may choose, and xfab's have 30
// bytes. So each side lists its regions in a directory that is itself a region. A
// peer reads one bucket of it the first time it uses a key, and the owner's
// program takes no part.
package directory

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/region"
	"github.com/xfab-io/xfab/rma"
)

// A Region is memory that the program has registered.
type Region struct {
	Key uint64
	// Base is the address by which peers name the first byte.
	Base   uint64
	Buf    []byte
	Access rma.Access // 0 if it is only for local use, which needs nothing
}

// An Entry is stored field by field, sealed with AES-GCM under a hash of the 64-bit
// key. So reading the directory gives nothing to a peer without that key, and a
// half-written entry does not open. A free one is zero.
const (
	baseSize     = 8
	sealOverhead = 12 + 16 // the nonce and the tag
	entrySize    = baseSize + 1 + 2*rma.KeySize + sealOverhead

	buckets    = 2048
	bucketSize = 32 * entrySize // four times the mean load at fi.MaxRegions
)

// locate returns the offset of a key's bucket, and the cipher of its entry.
func locate(key uint64) (offset int, aead cipher.AEAD) {
	sum := sha256.Sum256(binary.LittleEndian.AppendUint64(nil, key))
	block, _ := aes.NewCipher(sum[:16])           // fails only for another length
	aead, _ = cipher.NewGCMWithRandomNonce(block) // fails only for another cipher
	return int(binary.LittleEndian.Uint16(sum[16:])) % buckets * bucketSize, aead
}

// A Table opens regions to the peers of one endpoint. A nil one opens none.
type Table struct {
	endpoint *fabric.Endpoint
	table    *rma.Region
	listed   map[*Region]listing
}

type listing struct {
	region, words *rma.Region // may be one
	entry         []byte
}

// New returns a Table that lists the given regions.
func New(ep *fabric.Endpoint, regions map[uint64]*Region) (*Table, error) {
	table, err := ep.Register(make([]byte, buckets*bucketSize), rma.Read)
	if err != nil {
		return nil, err
	}
	dir := &Table{endpoint: ep, table: table, listed: map[*Region]listing{}}
	for _, r := range regions {
		if err := dir.Add(r); err != nil {
			dir.Close()
			return nil, err
		}
	}
	return dir, nil
}

// Key is what a peer needs for Lookup.
func (dir *Table) Key() rma.Key { return dir.table.Key() }

// Add opens a region.
func (dir *Table) Add(r *Region) error {
	if dir == nil {
		return nil
	}
	offset, aead := locate(r.Key)
	bucket := dir.table.Bytes()[offset:][:bucketSize]
	for len(bucket) > 0 && [entrySize]byte(bucket) != [entrySize]byte{} {
		bucket = bucket[entrySize:]
	}
	if len(bucket) == 0 {
		return fi.Errorf(fi.ErrNoKey, "too many keys collide with %#x; request another", r.Key)
	}
	l, head, err := dir.open(r)
	if err != nil {
		return err
	}
	plain := slices.Concat(binary.LittleEndian.AppendUint64(nil, r.Base), []byte{head}, l.region.Key().Bytes(), l.words.Key().Bytes())
	l.entry = aead.Seal(bucket[:0], nil, plain, nil)
	dir.listed[r] = l
	return nil
}

// open registers r. xfab's atomics take whole words, so memory that starts or ends
// inside one is registered twice: as it is, and as words confined to its bytes.
func (dir *Table) open(r *Region) (l listing, head uint8, err error) {
	words, before, after := region.Words(r.Buf)
	if r.Access&rma.Atomic == 0 || before+after == 0 {
		l.region, err = dir.endpoint.Register(r.Buf, r.Access)
		l.words = l.region
		return l, 0, err
	}
	if l.region, err = dir.endpoint.Register(r.Buf, r.Access&^rma.Atomic); err != nil {
		return l, 0, err
	}
	if l.words, err = dir.endpoint.Register(words, rma.Atomic); err != nil {
		l.region.Close()
		return l, 0, err
	}
	(*region.Handle)(l.words).Confine(before, after)
	return l, uint8(before), nil
}

// Remove closes a region.
func (dir *Table) Remove(r *Region) {
	if dir != nil {
		l := dir.listed[r]
		clear(l.entry)
		l.region.Close()
		l.words.Close()
		delete(dir.listed, r)
	}
}

// Close closes every region, and the table.
func (dir *Table) Close() {
	if dir != nil {
		for r := range dir.listed {
			dir.Remove(r)
		}
		dir.table.Close()
	}
}

// An Entry is what a peer's directory says of a 64-bit key.
type Entry struct {
	Base uint64
	// Head is the offset in Words of Key's first byte.
	Head uint8
	// Key is for reads and writes, and Words for atomics.
	Key, Words rma.Key
}

// Lookup looks a key up. It waits for the network.
func Lookup(p *fabric.Peer, directory rma.Key, key uint64) (found Entry, err error) {
	if directory == (rma.Key{}) {
		return found, fi.Errorf(fi.ErrNotSupported, "%v serves no RMA; open its endpoint with FI_RMA or FI_ATOMIC", p)
	}
	offset, aead := locate(key)
	bucket := make([]byte, bucketSize)
	if err := p.Read(context.Background(), directory, int64(offset), bucket); err != nil {
		return found, err
	}
	for entry := bucket; len(entry) > 0; entry = entry[entrySize:] {
		if plain, err := aead.Open(nil, nil, entry[:entrySize], nil); err == nil {
			found.Base, found.Head = binary.LittleEndian.Uint64(plain), plain[baseSize]
			keys := plain[baseSize+1:]
			err := errors.Join(found.Key.UnmarshalBinary(keys[:rma.KeySize]), found.Words.UnmarshalBinary(keys[rma.KeySize:]))
			return found, err
		}
	}
	return found, fi.Errorf(fi.ErrKeyRejected, "%v has no region with remote access under this key; it is wrong, or its region was closed", p)
}
