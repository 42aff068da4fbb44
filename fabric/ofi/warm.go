//go:build ofi && linux && cgo

package ofi

import (
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// warmUpTries bounds the attempts to reach ourselves, which a firewall may stop.
const warmUpTries = 200

// warmUp sends this endpoint an empty packet. rxm clears 17 MB inside its first
// send, which on a busy host would take much of the first peer's PeerTimeout.
// If it fails, that peer merely waits longer.
func (d *device) warmUp() {
	name, err := socketAddress(d.provider.name, d.provider.name, d.addr.Addr())
	if err != nil {
		return
	}
	self := &address{name: string(name), links: 1}
	if self.fabric, err = d.provider.insert(name); err != nil {
		return
	}
	d.addresses[self.name] = self
	defer func() {
		self.links--
		d.forget(self)
	}()
	s, err := d.slots.take(0)
	if err != nil {
		return
	}
	for range warmUpTries {
		if d.provider.post(verbSend, s, 0, self.fabric, 0, 0) == 0 {
			s.posted, s.peer, self.posted = true, self, 1
			d.abandoned += len(s.data)
			d.Poll(mono.Now())
			return
		}
		d.Poll(mono.Now())
		time.Sleep(retryInterval)
	}
	d.slots.give(s)
}
