package bulk

import (
	"runtime"
	"runtime/debug"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

// stuckMemory returns memory that stops whoever touches it, until release. touched waits for that.
func stuckMemory(s *multiproc.Side, size int) (mem []byte, touched, release func()) {
	const api, register, version, missing = 0xc018aa3f, 0xc020aa00, 0xaa, 1 // of linux/userfaultfd.h
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC, 0, 0)
	ioctl := func(request uintptr, argument [4]uint64) {
		if errno == 0 {
			_, _, errno = unix.Syscall(unix.SYS_IOCTL, fd, request, uintptr(unsafe.Pointer(&argument)))
		}
	}
	whole, err := unix.Mmap(-1, 0, 3*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	s.Must(err)
	ioctl(api, [4]uint64{version})
	if ioctl(register, [4]uint64{uint64(uintptr(unsafe.Pointer(&whole[size]))), uint64(size), missing}); errno != 0 {
		s.Fatal("userfaultfd: ", errno)
	}
	return whole, func() {
		_, err := unix.Read(int(fd), make([]byte, 32))
		s.Must(err)
	}, func() { s.Must(unix.Close(int(fd))) }
}

func TestRoundTripsPassAStuckCopy(t *testing.T) {
	labtest.NeedRoot(t)
	const size = 256 * kib
	setup := multiproc.Setup{Backend: "auto", Options: options{"shm": "off"}, Warm: true}
	in, out := setup, setup
	in.Name, out.Name = "write", "read"
	multiproc.RunAll(t, []multiproc.Setup{in, out}, multiproc.Test{Sides: multiproc.Sides{func(s *multiproc.Side) {
		// A thread in a page fault keeps its processor, and would hold up a collection.
		runtime.GOMAXPROCS(8)
		debug.SetGCPercent(-1)
		mem, touched, release := stuckMemory(s, size)
		s.Listen()
		s.Share("key", mem, rma.Read|rma.Write)
		s.Echo()
		touched()
		s.Say("stuck")
		defer release()
		s.Await("passed")
	}, func(s *multiproc.Side) {
		p, op := s.Dial(), fabric.Op{Kind: kinds[s.Setup.Name], Key: s.Key("key"), Buf: make([]byte, 3*size)}
		s.Say("warm")
		s.Await("pinging")
		s.Ping(p)
		op.Peer = p
		s.Do(op)
	}, func(s *multiproc.Side) {
		s.Warm = false
		p := s.Dial()
		s.Await("warm")
		s.Ping(p)
		for s.Say("pinging"); !s.Heard("stuck"); {
			s.Ping(p)
		}
		for range 200 {
			s.Ping(p)
		}
		s.Say("passed")
	}}})
}
