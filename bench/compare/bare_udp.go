//go:build linux

package main

import (
	"context"
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"
)

// bareUDP is a connected socket, kept from Go's network poller. It sends data
// as the longest GSO batches, and receives them whole.
type bareUDP struct {
	fd, size int
	batch    []byte
	inbox    [1 << 16]byte
	outbox   [small]byte
}

func openBareUDP(_ context.Context, o task) (bareLink, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	const maxBatch, maxSegments, socketBuffer = 1<<16 - 1 - 20 - 8, 64, 4 << 20
	size := payloadSize(o)
	b := &bareUDP{fd: fd, size: size, batch: make([]byte, min(maxBatch/size, maxSegments)*size)}
	for i := countOffset; i < len(b.batch); i += size {
		b.batch[i] = 1 // or the kernel would copy from its one page of zeros
	}
	here, there := o.Client, o.Server
	if o.Serve {
		here, there = there, here
	}
	address := func(a netip.AddrPort) unix.Sockaddr {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return b, errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_SEGMENT, size),
		unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_GRO, 1),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, socketBuffer),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, socketBuffer),
		unix.Bind(fd, address(here)),
		unix.Connect(fd, address(there)),
	)
}

func (b *bareUDP) send(packet []byte) error {
	if _, err := unix.Write(b.fd, packet); !errors.Is(err, unix.EAGAIN) {
		return err
	}
	return nil
}

func (b *bareUDP) ping(number, count uint64) error {
	putPing(b.outbox[:], number, count)
	return b.send(b.outbox[:])
}

func (b *bareUDP) flood() error { return b.send(b.batch) }

func (b *bareUDP) poll() (data int, ping []byte) {
	n, _ := unix.Read(b.fd, b.inbox[:]) // an error is as good as nothing
	switch {
	case n <= 0:
		return 0, nil
	case isPing(b.inbox[:]):
		return 0, b.inbox[:n]
	}
	return n / b.size, nil
}
