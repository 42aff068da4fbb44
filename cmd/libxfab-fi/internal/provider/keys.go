//go:build provider

package provider

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/directory"
	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

func random64() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // never fails
	return binary.LittleEndian.Uint64(b[:])
}

// A Region is memory that the program has registered with a domain.
type Region struct {
	directory.Region
	domain *Domain
}

func (d *Domain) Register(buf []byte, access, key uint64) (*Region, error) {
	r := &Region{directory.Region{Key: key, Buf: buf}, d}
	if d.virtual {
		r.Base = fi.AddressOf(buf)
	}
	if access&fi.RemoteRead != 0 {
		r.Access |= rma.Read
	}
	if access&fi.RemoteWrite != 0 {
		r.Access |= rma.Write
	}
	if r.Access == rma.Read|rma.Write {
		r.Access |= rma.Atomic
	}
	if d.ownKeys {
		r.Key = random64() >> 1 // never FI_KEY_NOTAVAIL
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	if r.Access != 0 {
		if d.regions[r.Key] != nil {
			return nil, fi.Errorf(fi.ErrNoKey, "key %#x is in use; request another", r.Key)
		}
		if len(d.regions) == fi.MaxRegions {
			return nil, fi.Errorf(fi.ErrNoSpace, "a domain holds %d regions with remote access; close some", fi.MaxRegions)
		}
		for _, c := range d.channels {
			if err := c.directory.Add(&r.Region); err != nil {
				r.withdraw()
				return nil, err
			}
		}
		d.regions[r.Key] = &r.Region
	}
	d.users.Add(1)
	return r, nil
}

func (r *Region) withdraw() {
	for _, c := range r.domain.channels {
		c.directory.Remove(&r.Region)
	}
}

func (r *Region) Close() error {
	d := r.domain
	d.mu.Lock()
	defer d.mu.Unlock()
	if r.Access != 0 {
		r.withdraw()
		delete(d.regions, r.Key)
	}
	d.users.Add(-1)
	return nil
}

// lookUp fetches the key for the first operation of the backlog, and moves on.
func (r *route) lookUp(key uint64) {
	peer, table := r.peer, r.remote.Directory
	r.lookingUp = true
	go func() {
		found, err := directory.Lookup(peer, table, key)
		e := r.endpoint
		e.domain.mu.Lock()
		defer e.domain.mu.Unlock()
		r.lookingUp = false
		switch {
		case r.peer != peer:
		case err == nil:
			if r.keys == nil || len(r.keys) >= 2*fi.MaxRegions {
				r.keys = map[uint64]directory.Entry{}
			}
			r.keys[key] = found
		case len(r.backlog) > 0 && r.backlog[0].needsKey() && r.backlog[0].key == key:
			// It is posted with no key, so that it fails in its queue as any other bad access does.
			o := r.backlog[0]
			o.err, o.retried, o.op.Peer, o.op.Key = err, true, peer, rma.Key{}
			e.channel.add(o, &o.op)
			r.backlog = r.backlog[1:]
		}
		r.advance()
	}()
}

func refusedAccess(err error) bool {
	return errors.Is(err, rma.ErrBadKey) || errors.Is(err, rma.ErrRange) || errors.Is(err, rma.ErrDenied)
}

// retryStale queues a refused access once more, in case its key has been closed and
// registered again since it was looked up. A refused access has had no effect.
func (o *operation) retryStale() bool {
	r := o.route
	// A write with a notice may have been placed behind a refused one, and placing it again does no harm.
	inDoubt := errors.Is(o.err, fabric.ErrInDoubt) && o.op.Kind != fabric.OpWriteNotify
	if !refusedAccess(o.err) || inDoubt || o.retried || r.peer != o.op.Peer || o.endpoint.closed {
		return false
	}
	if known := r.keys[o.key]; known.Key == o.op.Key || known.Words == o.op.Key {
		delete(r.keys, o.key)
	}
	o.retried, o.err = true, nil
	if r.exclusive == o { // nothing has passed it
		r.exclusive, r.backlog = nil, slices.Insert(r.backlog, 0, o)
	} else {
		r.backlog = append(r.backlog, o)
	}
	r.advance()
	return true
}
