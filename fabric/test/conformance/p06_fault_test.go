//go:build linux

package conformance

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/internal/region"
	"github.com/xfab-io/xfab/rma"
)

// mapFile maps a new file of size zeroed bytes.
func mapFile(s *side, size, protection int) ([]byte, *os.File) {
	s.Helper()
	fd, err := unix.MemfdCreate("conformance", unix.MFD_CLOEXEC)
	s.Must(err)
	file := os.NewFile(uintptr(fd), "conformance")
	s.Must(file.Truncate(int64(size)))
	mem, err := unix.Mmap(fd, 0, size, protection, unix.MAP_SHARED)
	s.Must(err)
	return mem, file
}

const readWrite = unix.PROT_READ | unix.PROT_WRITE

// A breakage makes mem, which maps file, fault from an offset on.
type breakage struct {
	name     string
	readable bool
	apply    func(mem []byte, file *os.File, from int) error
}

var breakages = []breakage{
	{"read-only", true, func(mem []byte, _ *os.File, from int) error { return unix.Mprotect(mem[from:], unix.PROT_READ) }},
	{"protected", false, func(mem []byte, _ *os.File, from int) error { return unix.Mprotect(mem[from:], unix.PROT_NONE) }},
	{"truncated", false, func(_ []byte, file *os.File, from int) error { return file.Truncate(int64(from)) }},
}

// good is how much of broken memory still works: whole pages, and many packets.
const good = 256 * kib

// broken returns twice good bytes, of which the second half faults.
func (b breakage) broken(s *side) []byte {
	mem, file := mapFile(s, 2*good, readWrite)
	s.Must(b.apply(mem, file, good))
	return mem
}

// deviceServes tells whether the back end gives an access that needs this right to a device.
func deviceServes(backend string, need region.Access) bool {
	return backend == "verbs" || backend == "gni" || backend == "ofi:cxi" || strings.HasPrefix(backend, "ofi:verbs") && need != region.Atomic
}

// skipOnHardware leaves out a device that pins pages, and so goes on serving them.
func skipOnHardware(t *testing.T) {
	if deviceServes(chosen.Backend, region.Write) {
		t.Skip("whether memory faults depends on what the device pins")
	}
}

func TestP06RegisterRefusesMemoryThatCannotServeItsRights(t *testing.T) {
	run(t, func(s *side) {
		s.Open()
		readOnly, _ := mapFile(s, good, unix.PROT_READ)
		s.Register(readOnly, rma.Read)
		for _, b := range breakages {
			for _, rights := range []rma.Access{rma.Read, rma.Write, rma.Atomic} {
				if _, err := s.E.Register(b.broken(s), rights); rights != rma.Read || !b.readable {
					s.Refused(err, fabric.ErrInvalid)
				}
			}
		}
		_, err := s.E.Register(readOnly, rma.Write)
		s.Fails(err, fabric.ErrInvalid, "faults")
		s.Must(unix.Munmap(readOnly))
		_, err = s.E.Register(readOnly, rma.Read)
		s.Fails(err, fabric.ErrInvalid, "faults")
	})
}

func TestP06FaultingRegionFailsOneOperation(t *testing.T) {
	skipOnHardware(t)
	try := func(s *side, p *fabric.Peer) {
		for _, b := range breakages {
			key := s.Key(b.name)
			faulted := func(err error) (inDoubt bool) { return s.Fails(err, rma.ErrDenied, "faulted").InDoubt }
			for _, n := range []int{16, 8 * kib, good} {
				off, buf := int64(good-n/2), make([]byte, n)
				multiproc.Equal(s, "a cut write's InDoubt", faulted(p.Write(s.Ctx, key, off, buf)), true)
				multiproc.Equal(s, "a cut write's InDoubt", faulted(p.WriteNotify(s.Ctx, key, off, buf, 1, nil)), true)
				if err := p.Read(s.Ctx, key, off, buf); b.readable {
					s.Must(err)
				} else {
					faulted(err)
				}
			}
			_, err := p.FetchAdd(s.Ctx, key, good, 1)
			faulted(err)
			_, err = p.CompareSwap(s.Ctx, key, good, 0, 1)
			faulted(err)

			got := make([]byte, good)
			s.Must(p.Write(s.Ctx, key, 0, pattern(1, good)))
			s.Must(p.Read(s.Ctx, key, 0, got))
			s.Same("the part that works", got, pattern(1, good))
		}
		s.Send(p, 2, nil)
	}
	run(t, func(s *side) {
		s.Listen()
		for _, b := range breakages {
			mem, file := mapFile(s, 2*good, readWrite)
			r := s.Register(mem, all)
			s.Must(b.apply(mem, file, good))
			s.Say(b.name, r.Key())
		}
		multiproc.Equal(s, "the first message's tag", s.Expect(anything, nil).Tag, 2)
		try(s, s.E.Self())
		multiproc.Equal(s, "the first message's tag", s.Expect(anything, nil).Tag, 2)
	}, func(s *side) { try(s, s.Dial()) })
}

func TestP06FaultingBufferFailsOneOperation(t *testing.T) {
	skipOnHardware(t)
	lengths := []int{16, 16 * kib, good}
	// send offers each message from memory that faults, where that is the endpoint's to read.
	send := func(s *side, p *fabric.Peer) {
		for _, b := range breakages {
			mem := b.broken(s)
			for _, n := range lengths {
				if !b.readable {
					q := s.E.NewQueue()
					q.Post(fabric.Op{Kind: fabric.OpSend, Peer: p, Tag: 1, Sync: true, Buf: mem[good-n/2:][:n]})
					var c [1]fabric.Completion
					_, err := q.Wait(s.Ctx, c[:])
					s.Must(err)
					s.Fails(c[0].Err, fabric.ErrInvalid, "faulted")
				}
				s.Send(p, 1, pattern(n, n))
			}
		}
	}
	// receive tries memory that faults first, and loses no message by that.
	receive := func(s *side) {
		for _, b := range breakages {
			mem := b.broken(s)
			for _, n := range lengths {
				_, err := s.E.Recv(s.Ctx, anything, mem[good-n/2:][:n])
				s.Fails(err, fabric.ErrInvalid, "faulted")
				s.Expect(anything, pattern(n, n))
			}
		}
	}
	run(t, func(s *side) {
		s.Listen()
		receive(s)
		sent := make(chan struct{})
		go func() {
			defer close(sent)
			send(s, s.E.Self())
		}()
		receive(s)
		<-sent
	}, func(s *side) { send(s, s.Dial()) })
}
