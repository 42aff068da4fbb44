package netio

import (
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/poller"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// maxPrefixes is how many changed prefixes are compared with each route.
	// Past it, all routes are looked up again.
	maxPrefixes = 64
	// maxNotices is how many notices one round reads.
	maxNotices = 4096
	// A round that took d is followed by a rest of restFactor × d, at most
	// maxRest, so that a host whose tables never settle keeps its processor.
	restFactor = 4
	maxRest    = 200 * time.Millisecond
)

// follower keeps each route's way as the kernel's tables have it. Its goroutine
// reads the kernel's notices, looks up again the routes that they touch, and
// leaves the results for the port to take.
type follower struct {
	tables  *tables
	notices int // a netlink socket
	sleeper *poller.Set
	// neighbours is whether next hops are needed, which is only for AF_XDP.
	neighbours bool
	host       atomic.Pointer[host]
	// changed is called when there is something to take, or a new host.
	changed    func(newHost bool)
	stop, done chan struct{}

	mu sync.Mutex
	// asked holds routes to follow (true) and to forget (false).
	asked map[*route]bool
	found map[*route]way

	// The rest is the goroutine's own.
	ways  map[*route]way
	byHop map[hop]routeSet
}

type routeSet map[*route]struct{}

// damage is what a round's notices may have changed.
type damage struct {
	host, routes bool
	prefixes     []netip.Prefix
	stale        routeSet
}

func newFollower(neighbours bool) (_ *follower, err error) {
	f := &follower{
		neighbours: neighbours, notices: -1, stop: make(chan struct{}),
		asked: map[*route]bool{}, found: map[*route]way{}, ways: map[*route]way{}, byHop: map[hop]routeSet{},
	}
	defer func() {
		if err != nil {
			f.close()
		}
	}()
	if f.tables, err = openTables(); err != nil {
		return nil, err
	}
	// Subscribing comes before reading, so that no change falls between the two.
	if err = f.subscribe(); err != nil {
		return nil, systemFault("follow the routing tables", err)
	}
	h, err := f.tables.host()
	if err != nil {
		return nil, err
	}
	f.host.Store(h)
	return f, nil
}

func (f *follower) subscribe() (err error) {
	if f.notices, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE); err != nil {
		return err
	}
	addr := unix.SockaddrNetlink{Family: unix.AF_NETLINK}
	for _, group := range []int{
		unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE,
		unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE, unix.RTNLGRP_NEXTHOP,
	} {
		addr.Groups |= 1 << (group - 1)
	}
	if f.neighbours {
		addr.Groups |= unix.RTMGRP_NEIGH
	}
	if err = unix.Bind(f.notices, &addr); err != nil {
		return err
	}
	if f.sleeper, err = poller.New(); err != nil {
		return err
	}
	return f.sleeper.Add(f.notices)
}

func (f *follower) start(changed func(newHost bool)) {
	f.changed, f.done = changed, make(chan struct{})
	go f.run()
}

// follow starts or stops following r.
func (f *follower) follow(r *route, on bool) {
	f.mu.Lock()
	f.asked[r] = on
	f.mu.Unlock()
	f.sleeper.Wake()
}

// take returns the ways that changed since it was last called.
func (f *follower) take() map[*route]way {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.found) == 0 {
		return nil
	}
	found := f.found
	f.found = map[*route]way{}
	return found
}

func (f *follower) run() {
	defer close(f.done)
	buf := make([]byte, 32<<10)
	for retry := false; ; {
		start := mono.Now()
		d := damage{host: retry, stale: routeSet{}}
		f.read(buf, &d)
		retry = !f.repair(&d)
		var rest time.Duration
		if retry {
			rest = maxRest
		} else if d.host || d.routes || len(d.prefixes) > 0 {
			rest = min(restFactor*mono.Now().Sub(start), maxRest)
		}
		if !f.rest(rest) {
			return
		}
		if !retry {
			f.sleeper.Sleep(mono.Never)
		}
	}
}

// rest reports whether to go on afterwards.
func (f *follower) rest(d time.Duration) bool {
	if d >= time.Millisecond {
		select {
		case <-f.stop:
		case <-time.After(d):
		}
	}
	select {
	case <-f.stop:
		return false
	default:
		return true
	}
}

func (f *follower) read(buf []byte, d *damage) {
	for range maxNotices {
		n, err := unix.Read(f.notices, buf)
		if errors.Is(err, unix.EAGAIN) {
			return
		}
		var notices []syscall.NetlinkMessage
		if err == nil {
			notices, err = syscall.ParseNetlinkMessage(buf[:n])
		}
		if err != nil { // some were lost, so anything may have changed
			d.host, d.routes = true, true
		}
		for _, m := range notices {
			f.note(m, d)
		}
	}
}

func (f *follower) note(m syscall.NetlinkMessage, d *damage) {
	switch m.Header.Type {
	case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH:
		if len(m.Data) >= unix.SizeofNdMsg {
			h := hop{int(native.Uint32(m.Data[4:])), parseAttributes(m.Data, unix.SizeofNdMsg).addr(unix.NDA_DST)}
			for r := range f.byHop[h] {
				d.stale[r] = struct{}{}
			}
		}
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		to := parseAttributes(m.Data, unix.SizeofRtMsg).addr(unix.RTA_DST)
		if to.IsValid() && len(d.prefixes) < maxPrefixes {
			d.prefixes = append(d.prefixes, netip.PrefixFrom(to, int(m.Data[1])))
		} else {
			d.routes = true
		}
	case unix.RTM_NEWLINK, unix.RTM_DELLINK, unix.RTM_NEWADDR, unix.RTM_DELADDR:
		d.host = true
	default:
		d.routes = true
	}
}

// repair reports whether it could read the tables.
func (f *follower) repair(d *damage) bool {
	if d.host {
		h, err := f.tables.host()
		if err != nil {
			return false
		}
		f.host.Store(h)
		f.changed(true)
	}
	f.mu.Lock()
	for r, on := range f.asked {
		if on {
			d.stale[r] = struct{}{}
		} else {
			f.forget(r)
			delete(d.stale, r)
			delete(f.found, r)
		}
	}
	clear(f.asked)
	f.mu.Unlock()
	// IPv4 routes vanish without notice when their interface goes down.
	if all := d.host || d.routes; all || len(d.prefixes) > 0 {
		for r := range f.ways {
			if all || slices.ContainsFunc(d.prefixes, func(p netip.Prefix) bool { return p.Contains(r.remote.Addr()) }) {
				d.stale[r] = struct{}{}
			}
		}
	}

	h, neighbours, news := f.host.Load(), map[hop]neighbour{}, false
	for r := range d.stale {
		news = f.lookUp(r, h, neighbours) || news
	}
	if news {
		f.changed(false)
	}
	return true
}

// lookUp reports whether r's way has changed. neighbours remembers this round's answers.
func (f *follower) lookUp(r *route, h *host, neighbours map[hop]neighbour) bool {
	w := f.tables.way(r.ends, h)
	old, followed := f.ways[r]
	f.forget(r)
	if next := w.hop(r.ends); f.neighbours && w.kind == unix.RTN_UNICAST && w.iface.unfit() == "" {
		if _, ok := neighbours[next]; !ok {
			neighbours[next] = f.tables.neighbour(next)
		}
		w.next = neighbours[next]
		if w.next.state == absent && w.iface.flags&unix.IFF_NOARP != 0 {
			w.next = neighbour{reachable, w.iface.mac} // as the kernel does
		}
		if f.byHop[next] == nil {
			f.byHop[next] = routeSet{}
		}
		f.byHop[next][r] = struct{}{}
	}
	f.ways[r] = w
	// A stale or absent entry is news each time, since it needs a nudge each time.
	if followed && w == old && w.next.state != stale && w.next.state != absent {
		return false
	}
	f.mu.Lock()
	f.found[r] = w
	f.mu.Unlock()
	return true
}

func (f *follower) forget(r *route) {
	w := f.ways[r]
	next := w.hop(r.ends)
	delete(f.ways, r)
	if delete(f.byHop[next], r); len(f.byHop[next]) == 0 {
		delete(f.byHop, next)
	}
}

func (f *follower) close() {
	close(f.stop)
	if f.sleeper != nil {
		_ = f.sleeper.Close()
	}
	if f.done != nil {
		<-f.done
	}
	if f.notices >= 0 {
		_ = unix.Close(f.notices)
	}
	if f.tables != nil {
		f.tables.close()
	}
}
