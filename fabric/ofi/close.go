//go:build ofi && linux && cgo

package ofi

import (
	"errors"
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// drainTimeout bounds the wait for operations that are on the wire as an endpoint closes.
const drainTimeout = 100 * time.Millisecond

func (d *device) Close() (err error) {
	d.cancel()
	if d.listener != nil {
		err = d.listener.Close()
	}
	d.goroutines.Wait()
	if d.provider == nil {
		return err
	}
	if d.profile.gni && !d.drain() {
		d.cfg.Logger.Warn("gni has not ended its operations to a lost peer, so their buffers stay allocated", "addr", d.addr)
		return errors.Join(err, d.provider.close())
	}
	return errors.Join(err, d.provider.stop(), d.slots.close(), d.provider.close())
}

// drain takes every slot back from gni, and reports whether it could. Each posted
// operation holds a reference to the endpoint, and closing that ends none of them.
func (d *device) drain() bool {
	for _, s := range d.slots.byContext {
		if s.posted && s.peer != nil {
			d.provider.cancel(s) // it completes, if it had not begun
		}
	}
	// The receives go last, since a message that finds none holds the endpoint too.
	for until := mono.Now().Add(drainTimeout); d.broken == nil && d.now < until; {
		if !d.Poll(mono.Now()) {
			if d.abandoned == 0 {
				break
			}
			time.Sleep(retryInterval)
		}
	}
	drained := d.abandoned == 0
	for _, s := range d.slots.byContext {
		if s.posted && s.peer == nil {
			d.provider.cancel(s) // one that is not found has completed
		}
	}
	return drained
}
