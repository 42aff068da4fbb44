package netio

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// shared is the memory that a port shares with the programs of all its devices,
// present and future. It stays valid when their agents go.
type shared struct {
	mu     sync.Mutex // also guards each device's offered
	chunks []chunk

	// The latest refusal stands for a while, so that many small calls cost little.
	refusal       error
	refusedSize   int
	refusedUntil  mono.Time
	refusedClaims *claims
}

type chunk struct {
	fd     int
	memory []byte
}

// Share implements Sharer.
func (p *port) Share(size int) ([]byte, error) {
	c := p.queues
	if c == nil {
		return nil, errors.New(p.noQueues)
	}
	memory, err := c.addChunk(size)
	if err == nil {
		c.offerChunks()
	}
	return memory, err
}

func (c *queueClient) addChunk(size int) ([]byte, error) {
	s, claims := &c.shared, c.published.Load()
	s.mu.Lock()
	defer s.mu.Unlock()
	if claims == s.refusedClaims && size >= s.refusedSize && mono.Now() < s.refusedUntil {
		return nil, s.refusal
	}
	fd, err := c.newChunk(*claims, size)
	if err != nil {
		s.refusal, s.refusedSize, s.refusedUntil, s.refusedClaims = err, size, mono.Now().Add(refusalLife), claims
		if errors.Is(err, agent.ErrNotAnswering) { // finding that out takes time, and its end is announced
			s.refusedSize, s.refusedUntil = 0, mono.Now().Add(retryInterval)
		}
		return nil, err
	}
	memory, err := region.Map(fd, size)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("map memory for the XDP program: %w", err), unix.Close(fd))
	}
	s.chunks = append(s.chunks, chunk{fd, memory})
	return memory, nil
}

func (s *shared) forgetRefusal() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refusedClaims = nil
}

// newChunk asks the agents that serve the port. While none does, it asks any,
// since a route may yet lead there.
func (c *queueClient) newChunk(claims claims, size int) (fd int, err error) {
	var serving, others []int
	for index, i := range c.host.Load().interfaces {
		if claims[index].device != nil {
			serving = append(serving, index)
		} else if i.unfit() == "" {
			others = append(others, index)
		}
	}
	if len(serving) == 0 {
		serving = others
	}
	var refusal error
	for _, index := range serving {
		err := c.namespace.Do(func() (err error) {
			fd, err = agent.NewChunk(index, size)
			return err
		})
		if err == nil {
			return fd, nil
		}
		if !errors.Is(err, agent.ErrNoAgent) {
			refusal = err
		}
	}
	switch {
	case refusal != nil:
		return -1, refusal
	case c.request.Attach:
		return bpf.NewChunk(size) // for the program that this process will attach
	}
	return -1, errors.New("no agent runs on this host: run 'sudo xfab up IFACE' first")
}

// offerChunks gives each device's program the chunks that it lacks. Requests for
// one that a program has refused reach the process, which answers them alike.
func (c *queueClient) offerChunks() {
	s := &c.shared
	s.mu.Lock()
	defer s.mu.Unlock()
	for index, cl := range *c.published.Load() {
		for d := cl.device; d != nil && d.offered < len(s.chunks); d.offered++ {
			err := c.namespace.Do(func() error { return agent.Share(index, c.request.Socket, d.offered, s.chunks[d.offered].fd) })
			if errors.Is(err, agent.ErrNotAnswering) {
				break // until it resumes
			}
			if err != nil && !d.gone() {
				c.log.Warn("the XDP program will not answer reads and atomics by itself", "device", cl.iface.name, "why", err)
			}
		}
	}
}

func (s *shared) close() (err error) {
	for _, c := range s.chunks {
		err = errors.Join(err, region.Unmap(c.memory), unix.Close(c.fd))
	}
	s.chunks = nil
	return err
}

// epoch is what the program's clock reads at the mono.Time zero, in nanoseconds.
// That is the host's monotonic clock, from which a time namespace's differs.
var epoch = sync.OnceValue(func() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // which cannot fail
	epoch := now.Nano() - int64(mono.Now())
	offsets, _ := os.ReadFile("/proc/self/timens_offsets") // none without such namespaces
	for line := range strings.Lines(string(offsets)) {
		var seconds, nanoseconds int64
		if _, err := fmt.Sscanf(line, "monotonic %d %d", &seconds, &nanoseconds); err == nil {
			epoch -= seconds*int64(time.Second) + nanoseconds
		}
	}
	return epoch
})
