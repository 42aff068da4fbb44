package xsk

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// optionTxBudget is XDP_MAX_TX_SKB_BUDGET, from Linux 6.17.
const optionTxBudget = 9

// txBudget is how many frames one system call may copy, in place of 32.
const txBudget = 128

// Handle is a socket as two descriptors, which can be sent to another process
// with SCM_RIGHTS and put into a Handle there, with the same Config.
type Handle struct {
	Config Config
	// Socket is the AF_XDP socket and Memory the sealed memfd of its buffers.
	Socket, Memory int
}

// Open creates, maps and binds a socket.
func Open(cfg Config) (*Socket, error) {
	h, err := Create(cfg)
	if err != nil {
		return nil, err
	}
	defer h.Close()
	s, err := h.Map()
	if err != nil {
		return nil, err
	}
	if err := h.Bind(); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Create makes a socket with its memory and rings, which can be bound to the
// configured device only. The memory counts against this process's
// RLIMIT_MEMLOCK, whoever uses it.
func Create(cfg Config) (*Handle, error) {
	cfg = cfg.withDefaults()
	if err := cfg.check(); err != nil {
		return nil, err
	}
	fd, err := unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	switch {
	case errors.Is(err, unix.EPERM):
		return nil, fmt.Errorf("xsk: create a socket: %w: it needs CAP_NET_RAW", err)
	case errors.Is(err, unix.EAFNOSUPPORT):
		return nil, fmt.Errorf("xsk: create a socket: %w: the kernel lacks CONFIG_XDP_SOCKETS", err)
	case err != nil:
		return nil, fmt.Errorf("xsk: create a socket: %w", err)
	}
	h := &Handle{Config: cfg, Socket: fd, Memory: -1}
	for _, step := range []func() error{h.makeMemory, h.makeRings, h.offerBuffers} {
		if err := step(); err != nil {
			return nil, errors.Join(err, h.Close())
		}
	}
	return h, nil
}

// makeMemory seals the size, so that no holder can take pages from another.
func (h *Handle) makeMemory() error {
	fd, err := unix.MemfdCreate("xsk-umem", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return fmt.Errorf("xsk: create memory: %w", err)
	}
	h.Memory = fd
	size := h.Config.MemorySize()
	if err := unix.Ftruncate(fd, int64(size)); err != nil {
		return fmt.Errorf("xsk: size memory: %w", err)
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL); err != nil {
		return fmt.Errorf("xsk: seal memory: %w", err)
	}
	memory, err := h.mapMemory()
	if err != nil {
		return err
	}
	// The kernel pins the pages, so this mapping need not last.
	err = errors.Join(registerMemory(h.Socket, memory, h.Config.BufferSize), unmap(memory))
	if errors.Is(err, unix.ENOBUFS) {
		return fmt.Errorf("xsk: lock %d KiB: %w: raise the memlock limit (ulimit -l) or grant CAP_IPC_LOCK", size>>10, err)
	}
	if err != nil {
		return fmt.Errorf("xsk: register memory: %w", err)
	}
	return nil
}

func (h *Handle) mapMemory() ([]byte, error) {
	m, err := unix.Mmap(h.Memory, 0, h.Config.MemorySize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return nil, fmt.Errorf("xsk: map memory: %w", err)
	}
	return m, nil
}

// makeRings gives each ring that we fill room for all the buffers that can be
// in it, so that we never have to check for space.
func (h *Handle) makeRings() error {
	c := h.Config
	for _, o := range []struct{ level, name, value int }{
		{unix.SOL_XDP, unix.XDP_UMEM_FILL_RING, c.fillRing()},
		{unix.SOL_XDP, unix.XDP_RX_RING, c.RxBuffers},
		{unix.SOL_XDP, unix.XDP_TX_RING, c.TxBuffers},
		{unix.SOL_XDP, unix.XDP_UMEM_COMPLETION_RING, c.TxBuffers},
		{unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, c.Ifindex},
	} {
		if err := unix.SetsockoptInt(h.Socket, o.level, o.name, o.value); err != nil {
			return fmt.Errorf("xsk: set up rings: %w", err)
		}
	}
	// These only spare system calls in copy mode, so a refusal does no harm.
	_ = unix.SetsockoptInt(h.Socket, unix.SOL_XDP, optionTxBudget, min(txBudget, c.TxBuffers))
	_ = unix.SetsockoptInt(h.Socket, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, c.TxBuffers*c.BufferSize)
	return nil
}

// offerBuffers fills the fill ring now, because a zero-copy driver takes its
// first buffers during the bind.
func (h *Handle) offerBuffers() error {
	off, err := getOption[unix.XDPMmapOffsets](h.Socket, unix.XDP_MMAP_OFFSETS)
	if err != nil {
		return fmt.Errorf("xsk: find the rings: %w", err)
	}
	var fill ring[uint64]
	if err := fill.mmap(h.Socket, unix.XDP_UMEM_PGOFF_FILL_RING, off.Fr, h.Config.fillRing()); err != nil {
		return err
	}
	for i := range h.Config.fillBuffers() {
		fill.push(uint64((h.Config.TxBuffers + i) * h.Config.BufferSize))
	}
	fill.producer.Store(fill.next)
	return fill.unmap()
}

// Bind takes the queue. The error is EBUSY while another socket has it, which
// includes some milliseconds after that socket's close; Bind may be repeated.
func (h *Handle) Bind() error {
	c := h.Config
	addr := unix.SockaddrXDP{Flags: unix.XDP_USE_NEED_WAKEUP, Ifindex: uint32(c.Ifindex), QueueID: uint32(c.Queue)}
	if c.Copy {
		addr.Flags |= unix.XDP_COPY
	}
	if c.MultiBuffer {
		addr.Flags |= unix.XDP_USE_SG
	}
	if err := unix.Bind(h.Socket, &addr); err != nil {
		return fmt.Errorf("xsk: bind to queue %d of interface %d: %w", c.Queue, c.Ifindex, err)
	}
	return nil
}

// Map makes the socket usable in this process; do so once for a socket. The
// Socket has its own descriptor and outlives the Handle. Before Linux 6.4, Map
// must come before Bind and fails with EBUSY after it.
func (h *Handle) Map() (*Socket, error) {
	cfg := h.Config.withDefaults()
	if err := cfg.check(); err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if err := unix.Fstat(h.Memory, &stat); err != nil {
		return nil, fmt.Errorf("xsk: inspect memory: %w", err)
	}
	if stat.Size != int64(cfg.MemorySize()) {
		return nil, fmt.Errorf("xsk: the memory has %d bytes and the Config needs %d: use the creator's Config", stat.Size, cfg.MemorySize())
	}
	fd, err := unix.FcntlInt(uintptr(h.Socket), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("xsk: duplicate the socket: %w", err)
	}
	s := newSocket(fd, cfg)
	if s.memory, err = h.mapMemory(); err == nil {
		err = s.mapRings()
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// ZeroCopy is whether the bound socket's driver works in its buffers directly.
func (h *Handle) ZeroCopy() bool { return zeroCopy(h.Socket) }

// Stats returns the kernel's counts. TxDropped is known to the Socket alone.
func (h *Handle) Stats() (Stats, error) { return kernelStats(h.Socket) }

// Close closes the Handle's descriptors.
func (h *Handle) Close() error {
	return errors.Join(closeOnce(&h.Socket), closeOnce(&h.Memory))
}

func closeOnce(fd *int) error {
	old := *fd
	if old < 0 {
		return nil
	}
	*fd = -1
	return unix.Close(old)
}
