package netio

import (
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/mono"
)

// A claim is the outcome of asking for AF_XDP on an interface. With neither a
// device nor an error, the answer is yet to come.
type claim struct {
	device *device
	err    error
	// iface is the interface as it was when we asked.
	iface iface
	// routed is whether a route led there by then.
	routed bool
	at     mono.Time
}

// A refusal can lapse without notice, as when another program is detached. So
// it holds for new routes only for refusalLife, and one that the agent cannot
// explain, such as a lack of descriptors, is retried after retryInterval.
const (
	refusalLife   = time.Second
	retryInterval = 5 * time.Second
)

// answers is whether the claim is the answer for a route opened at the given time.
func (cl claim) answers(opened mono.Time) bool {
	return cl.device != nil || cl.err != nil && cl.routed && opened.Sub(cl.at) < refusalLife
}

func (cl claim) transient() bool {
	kinds := []error{agent.ErrNoAgent, agent.ErrBusy, agent.ErrDenied, agent.ErrUnsupported}
	return cl.err != nil && cl.routed && !slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(cl.err, kind) })
}

// claims are by interface index. A published map never changes.
type claims map[int]claim

// queueClient gets AF_XDP sockets from the interfaces' agents, as those come and
// go. That can take a while, so it has a goroutine of its own.
//
// A device passes from the queue client to the port by being published. Once it is
// no longer published the port gives it back, and only then is it closed.
type queueClient struct {
	request   agent.Request // all but the interface
	namespace agent.Namespace
	watcher   *agent.Watcher
	host      *atomic.Pointer[host]
	// listens is whether strangers may dial in through an interface.
	listens func(iface, *host) bool
	changed func()
	log     *slog.Logger
	shared  shared
	table   sessionTable

	published atomic.Pointer[claims]
	kick      chan struct{}
	stop      chan struct{}
	running   sync.WaitGroup

	mu sync.Mutex
	// routed has, for each interface, when the latest route that asked for it was opened.
	routed map[int]mono.Time
	// polled are the devices that the port has taken and not given back.
	polled map[*device]bool

	// The rest is the goroutine's own.
	claims    claims
	withdrawn map[int]*device
	// ringSizes has those that have grown.
	ringSizes map[int]int
}

func newQueueClient(request agent.Request, h *atomic.Pointer[host], listens func(iface, *host) bool, changed func()) (*queueClient, error) {
	c := &queueClient{
		request: request, host: h, listens: listens, changed: changed,
		kick: make(chan struct{}, 1), stop: make(chan struct{}),
		routed: map[int]mono.Time{}, polled: map[*device]bool{},
		claims: claims{}, withdrawn: map[int]*device{}, ringSizes: map[int]int{},
	}
	c.published.Store(&claims{})
	var err error
	if c.namespace, err = agent.CurrentNamespace(); err != nil {
		return nil, err
	}
	if c.watcher, err = agent.Watch(); err != nil {
		c.namespace.Close()
		return nil, err
	}
	return c, nil
}

// want asks for a claim on an interface that a route leads to.
func (c *queueClient) want(index int, opened mono.Time) {
	c.mu.Lock()
	c.routed[index] = max(c.routed[index], opened)
	c.mu.Unlock()
	c.wake()
}

// take returns the present claims. The port may use their devices, and no
// others, until it next calls take; drop is called for each that it loses.
func (c *queueClient) take(drop func(*device)) *claims {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := c.published.Load()
	for d := range c.polled {
		if (*now)[d.index].device != d {
			drop(d)
			delete(c.polled, d)
			c.wake()
		}
	}
	for _, cl := range *now {
		if cl.device != nil {
			c.polled[cl.device] = true
		}
	}
	return now
}

func (c *queueClient) wake() {
	select {
	case c.kick <- struct{}{}:
	default:
	}
}

func (c *queueClient) run() {
	var retry <-chan time.Time
	for {
		if retry == nil && slices.ContainsFunc(slices.Collect(maps.Values(c.claims)), claim.transient) {
			retry = time.After(retryInterval)
		}
		select {
		case <-c.stop:
			return
		case <-retry:
			retry = nil
			c.round(true)
		case <-c.kick:
			c.round(false)
		case <-c.watcher.C:
			c.shared.forgetRefusal()
			c.round(true)
		}
	}
}

// round brings the claims up to date. With again, it repeats those that were refused.
func (c *queueClient) round(again bool) {
	h := c.host.Load()
	c.withdraw(h)
	for index, i := range h.interfaces {
		c.mu.Lock()
		opened, routed := c.routed[index]
		c.mu.Unlock()
		if !routed && !c.listens(i, h) || i.unfit() != "" || c.withdrawn[index] != nil {
			continue
		}
		old := c.claims[index]
		if old.device != nil || old.err != nil && !again && old.iface == i && (!routed || old.answers(opened)) {
			continue
		}
		select {
		case <-c.stop:
			return
		default:
		}
		cl := c.ask(i, routed)
		c.claims[index] = cl
		if cl.device != nil || routed {
			c.publish()
			c.offerChunks()
		}
	}
	if again {
		c.offerChunks() // an agent may have resumed
	}
}

func (c *queueClient) ask(i iface, routed bool) claim {
	request := c.request
	// No interface is changed merely because strangers might use it.
	request.Ifindex, request.Attach = i.index, request.Attach && routed
	request.Ring = c.ringSize(i.index)
	var lease *agent.Lease
	err := c.namespace.Do(func() (err error) {
		lease, err = c.table.claim(request)
		return err
	})
	if err != nil {
		return claim{err: err, iface: i, routed: routed, at: mono.Now()}
	}
	if lease.Shortfall != nil && lease.Ring == nil {
		c.log.Warn("packets on some queues go through the kernel", "device", i.name, "queues", len(lease.Sockets), "of", lease.Queues, "why", lease.Shortfall)
	}
	d := newDevice(i, lease)
	d.ringMayGrow = lease.Ring != nil && lease.Ring.Size() == request.Ring && request.Ring < bpf.MaxRing
	c.running.Go(func() {
		select {
		case <-lease.Gone():
			c.wake()
			if err := lease.Err(); err != nil {
				c.log.Warn("going back to kernel UDP, since nobody watches the host's rules", "device", i.name, "why", err)
			}
		case <-d.closed:
		case <-c.stop:
		}
	})
	return claim{device: d, iface: i, routed: routed, at: mono.Now()}
}

// withdraw unpublishes the devices that no longer serve, and closes those that
// the port has given back.
func (c *queueClient) withdraw(h *host) {
	before := len(c.claims)
	for index, cl := range c.claims {
		i, exists := h.interfaces[index]
		d := cl.device
		if d != nil && (!exists || i.unfit() != "" || d.gone()) {
			if c.withdrawn[index] = d; d.outgrown.Load() {
				c.ringSizes[index] = ringGrowth * c.ringSize(index)
			}
			delete(c.claims, index)
		}
		if !exists {
			delete(c.claims, index)
			delete(c.ringSizes, index)
		}
	}
	if len(c.claims) != before {
		c.publish()
	}
	for index, d := range c.withdrawn {
		c.mu.Lock()
		polled := c.polled[d]
		c.mu.Unlock()
		if !polled {
			_ = d.close() // nothing more can be done for it
			delete(c.withdrawn, index)
		}
	}
	c.mu.Lock()
	maps.DeleteFunc(c.routed, func(index int, _ mono.Time) bool { return c.host.Load().interfaces[index].index == 0 })
	c.mu.Unlock()
}

func (c *queueClient) publish() {
	now := maps.Clone(c.claims)
	c.published.Store(&now)
	c.changed()
}

func (c *queueClient) close() error {
	close(c.stop)
	c.running.Wait()
	err := errors.Join(c.watcher.Close(), c.shared.close(), c.table.close())
	for _, cl := range c.claims {
		if cl.device != nil {
			err = errors.Join(err, cl.device.close())
		}
	}
	for _, d := range c.withdrawn {
		err = errors.Join(err, d.close())
	}
	c.namespace.Close()
	return err
}
