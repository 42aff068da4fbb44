package tcp

import (
	"cmp"
	"os"

	"golang.org/x/sys/unix"
)

// Much of what sendmsg costs is new pages for its copy. So a sender makes the copy itself, in a
// ring of huge pages, and splices those into the socket. The program's own pages would spare the
// copy too, but the kernel could not be made to give them back.
//
// The kernel may hold a page until the peer has read it, which the peer reports. Every ring serves
// one subflow, so a false report shows a peer only its own later bytes.

const (
	stagingSize = 4 << 20
	maxStaged   = uint64(len(spareBuffer{}))
	// stagingLap leaves room for a batch that begins just before its end.
	stagingLap = stagingSize - maxStaged
	// reportReadEvery is how many bytes a receiver reads between its reports.
	reportReadEvery = stagingSize / 4
	// maxStagings bounds those of an endpoint. Further subflows use sendmsg.
	maxStagings = 8
	// minStaged is the least batch for which splicing is the faster.
	minStaged = 128 << 10
	// The kernel splices 16 pages at a time, and would send what exceeds a GSO batch by itself.
	maxSpliced, maxPiped = 60 << 10, 4 * maxSpliced
)

// staging is a sender's ring, and the pipe that leads from it to the socket.
type staging struct {
	memory []byte
	pipe   [2]int
	// piped counts the unsent bytes that are in the pipe.
	piped int
}

// stage finds the batch a place in the ring, unless there is none or the kernel may still hold that.
func (s *sender) stage() {
	if t := s.f.t; s.staging == nil && s.stagingErr == nil && t.stagings < maxStagings {
		if s.staging, s.stagingErr = newStaging(); s.stagingErr == nil {
			t.stagings++
		}
	}
	if s.staging != nil && s.total+maxStaged <= s.read+stagingLap {
		s.staged = s.staging.memory[s.total%stagingLap:][:0:maxStaged]
	}
}

func (s *sender) closeStaging() {
	if s.staging != nil {
		s.staging.close()
		s.staging = nil
		s.f.t.stagings--
	}
}

func newStaging() (g *staging, err error) {
	g = new(staging)
	if g.memory, err = unix.Mmap(-1, 0, stagingSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS); err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	if err = unix.Pipe2(g.pipe[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		_ = unix.Munmap(g.memory)
		return nil, os.NewSyscallError("pipe2", err)
	}
	// Some containers forbid vmsplice. These calls move nothing.
	_, refusal := vmsplice(g.pipe[1], nil)
	if _, errno := splice(g.pipe[0], g.pipe[1], 0); refusal != 0 || errno != 0 {
		g.close()
		return nil, os.NewSyscallError("vmsplice or splice", cmp.Or(refusal, errno))
	}
	// Both only tune.
	_ = unix.Madvise(g.memory, unix.MADV_HUGEPAGE)
	_, _ = unix.FcntlInt(uintptr(g.pipe[1]), unix.F_SETPIPE_SZ, maxPiped)
	return g, nil
}

// close leaves the pages that the kernel still holds to the kernel.
func (g *staging) close() {
	_ = unix.Close(g.pipe[0])
	_ = unix.Close(g.pipe[1])
	_ = unix.Munmap(g.memory)
}

// send is vector.transfer for b, which lies in the ring and starts with the bytes in the pipe.
func (g *staging) send(fd int, b []byte) (n int, exhausted bool, errno unix.Errno) {
	mask := blockSIGPIPE()
	for n < len(b) && errno == 0 {
		if g.piped == 0 {
			g.piped, errno = vmsplice(g.pipe[1], b[n:min(n+maxPiped, len(b))])
			continue
		}
		var moved int
		if moved, errno = splice(g.pipe[0], fd, min(g.piped, len(b)-n, maxSpliced)); moved == 0 {
			errno = cmp.Or(errno, unix.EPIPE)
		}
		n, g.piped = n+moved, g.piped-moved
	}
	if exhausted = errno == unix.EAGAIN; exhausted || errno == unix.EINTR {
		errno = 0
	}
	restoreSignals(&mask, errno != 0)
	return n, exhausted, errno
}
