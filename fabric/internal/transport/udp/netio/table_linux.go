package netio

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/host/agent"
)

// sessionTable is the port's one session table, which the programs of all its
// devices read. The queue client makes it with the first claim, before publishing that.
type sessionTable struct {
	chunk
	entries *bpf.SessionTable
}

// claim is agent.Claim, and gives the table to the interface's program, which takes no packet without.
func (t *sessionTable) claim(request agent.Request) (lease *agent.Lease, err error) {
	if t.entries == nil {
		defer func() {
			if err != nil { // an endpoint without a queue or a ring locks no memory
				err, *t = errors.Join(err, t.close()), sessionTable{}
			}
		}()
		// The sockets may take all that is left of the quota, so the table comes first.
		_ = t.create(request.Ifindex) // Claim may have to start the agent, or will say more
	}
	if lease, err = agent.Claim(request); err != nil {
		return nil, err
	}
	if t.entries == nil {
		err = t.create(request.Ifindex)
	}
	if err == nil {
		err = agent.Share(request.Ifindex, request.Socket, bpf.SessionChunk, t.fd)
	}
	if err != nil {
		return nil, errors.Join(err, lease.Close())
	}
	return lease, nil
}

func (t *sessionTable) create(ifindex int) error {
	fd, err := agent.NewTable(ifindex)
	if err != nil {
		return err
	}
	memory, err := unix.Mmap(fd, 0, bpf.SessionTableSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return errors.Join(fmt.Errorf("map the session table: %w", err), unix.Close(fd))
	}
	t.chunk, t.entries = chunk{fd, memory}, bpf.SessionTableAt(memory)
	return nil
}

func (t *sessionTable) close() error {
	if t.entries == nil {
		return nil
	}
	return errors.Join(unix.Munmap(t.memory), unix.Close(t.fd))
}
