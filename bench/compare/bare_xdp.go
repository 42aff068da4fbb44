//go:build linux

package main

import (
	"context"
	"encoding/binary"
	"errors"
	"net"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/xsk"
)

const (
	// A frame has an Ethernet header, and leaves the room of an IPv4 and a UDP header unused.
	ethernetHeader = 14
	frameHeader    = ethernetHeader + 20 + 8
	// etherType is one of those set aside for experiments.
	etherType = 0x88b5
	batch     = 128
)

type bareXDP struct {
	socket *xsk.Socket
	size   int
	header [ethernetHeader]byte
	frames [batch][]byte
	// attached keeps the program from the garbage collector.
	attached []any
}

func openBareXDP(ctx context.Context, o task) (bareLink, error) {
	iface, err := net.InterfaceByName(lab.Interface)
	if err != nil {
		return nil, err
	}
	b := &bareXDP{size: payloadSize(o)}
	copy(b.header[:], "\xff\xff\xff\xff\xff\xff")
	copy(b.header[6:], iface.HardwareAddr)
	binary.BigEndian.PutUint16(b.header[12:], etherType)

	handle, err := xsk.Create(xsk.Config{Ifindex: iface.Index})
	if err != nil {
		return nil, err
	}
	defer handle.Close()
	if b.socket, err = handle.Map(); err != nil {
		return nil, err
	}
	err = await(ctx, "the last trial to free the queue", func() (bool, error) {
		if err := handle.Bind(); !errors.Is(err, unix.EBUSY) {
			return true, err
		}
		return false, nil
	})
	if err != nil {
		return nil, err
	}
	return b, b.attach(iface.Index)
}

// attach loads the least program that steers our frames. Generic mode is what
// "xfab up" picks for a veth, where native mode is no faster.
func (b *bareXDP) attach(ifindex int) error {
	sockets, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.XSKMap, KeySize: 4, ValueSize: 4, MaxEntries: 1})
	if err != nil {
		return err
	}
	if err := sockets.Put(uint32(0), uint32(b.socket.FD())); err != nil {
		return err
	}
	const xdpPass = 2
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.XDP, License: "Dual MIT/GPL", Instructions: asm.Instructions{
		asm.Mov.Imm(asm.R0, xdpPass),
		asm.LoadMem(asm.R2, asm.R1, 0, asm.Word), // data
		asm.LoadMem(asm.R3, asm.R1, 4, asm.Word), // data_end
		asm.Mov.Reg(asm.R4, asm.R2),
		asm.Add.Imm(asm.R4, ethernetHeader),
		asm.JGT.Reg(asm.R4, asm.R3, "out"),
		asm.LoadMem(asm.R2, asm.R2, 12, asm.Half),
		asm.JNE.Imm(asm.R2, int32(binary.NativeEndian.Uint16(b.header[12:])), "out"),
		asm.LoadMapPtr(asm.R1, sockets.FD()),
		asm.Mov.Imm(asm.R2, 0),
		asm.Mov.Imm(asm.R3, xdpPass),
		asm.FnRedirectMap.Call(),
		asm.Return().WithSymbol("out"),
	}})
	if err != nil {
		return err
	}
	attached, err := link.AttachXDP(link.XDPOptions{Program: program, Interface: ifindex, Flags: link.XDPGenericMode})
	b.attached = []any{sockets, program, attached}
	return err
}

// queue commits one frame, unless all buffers are in flight.
func (b *bareXDP) queue(size int, number, count uint64) {
	if frame := b.socket.Buffer(frameHeader + size); frame != nil {
		copy(frame, b.header[:])
		putPing(frame[frameHeader:], number, count)
		b.socket.Commit(len(frame))
	}
}

func (b *bareXDP) ping(number, count uint64) error {
	b.queue(small, number, count)
	return b.socket.Flush()
}

func (b *bareXDP) flood() error {
	for range batch {
		b.queue(b.size, 0, 0)
	}
	return b.socket.Flush()
}

func (b *bareXDP) poll() (data int, ping []byte) {
	for _, frame := range b.frames[:b.socket.Receive(b.frames[:])] {
		if isPing(frame[frameHeader:]) {
			ping = frame[frameHeader:]
		} else {
			data++
		}
	}
	return data, ping
}
