package shm

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net/netip"
	"os"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// sink keeps what a conn delivers.
type sink struct {
	ignored
	stream []byte
	ended  error
}

func (s *sink) Received(b []byte) int { s.stream = append(s.stream, b...); return 1 }
func (s *sink) Ended(why error)       { s.ended = why }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// pair returns the two ends of a connection, which have no socket. got has the events of to.
func pair(t testing.TB) (from, to *conn, got *sink) {
	host := &Transport{epoll: -1, cfg: transport.Config{PeerTimeout: time.Hour, Regions: region.NewTable([32]byte{})}}
	from, to, got = host.newConn(netip.AddrPort{}), host.newConn(netip.AddrPort{}), new(sink)
	from.events, to.events, to.admitted = ignored{}, got, true
	for _, ends := range [][2]*conn{{from, to}, {to, from}} {
		file, err := ends[0].makeRing()
		must(t, err)
		must(t, ends[1].mapPeer(file))
		ends[0].start(time.Hour)
		t.Cleanup(ends[0].free)
	}
	return from, to, got
}

// The data is full of what the next lap's headers will be.
func TestOldBytesNeverPassForARecord(t *testing.T) {
	from, to, got := pair(t)
	random := rand.New(rand.NewPCG(1, 2))
	for from.head < 8*ringSize {
		body := make([]byte, 1+random.IntN(transport.MaxFrame))
		for at := lineSize - headerSize; at+headerSize <= len(body); at += lineSize {
			le.PutUint64(body[at:], uint64(stamp(from.head+uint64(headerSize+at)+ringSize))|uint64(bytesRecord)<<32|lineSize<<40)
		}
		if !from.Send(nil, body) {
			t.Fatal("an empty ring has no room")
		}
		from.flush()
		if to.poll(mono.Now()); !bytes.Equal(got.stream, body) {
			t.Fatalf("at position %d, %d bytes were sent and %d delivered", from.head, len(body), len(got.stream))
		}
		got.stream = nil
	}
}

func TestOverwrittenRecordEndsTheConnection(t *testing.T) {
	from, to, got := pair(t)
	from.Send(nil, []byte("lost"))
	from.flush()
	from.ours.header(0).Store(0)
	from.tick(mono.Now())
	to.tick(mono.Now())
	if to.poll(mono.Now()); !errors.Is(got.ended, transport.ErrPeerLost) {
		t.Errorf("the connection ended with %v", got.ended)
	}
}

func TestFileThatCouldFaultIsRefused(t *testing.T) {
	for name, f := range map[string]struct{ size, seals int }{
		"unsealed":  {ringFileSize(), 0},
		"shrinking": {ringFileSize(), unix.F_SEAL_FUTURE_WRITE},
		"short":     {ringFileSize() - pageSize, unix.F_SEAL_SHRINK | unix.F_SEAL_FUTURE_WRITE},
	} {
		fd, err := newFile(name, f.size)
		must(t, err)
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, f.seals)
		if must(t, err); new(conn).mapPeer(fd) == nil {
			t.Errorf("a file that is %s was mapped", name)
		}
	}
}

func TestNeighbourCannotChangeOurFiles(t *testing.T) {
	c, allocations := new(conn), new(regions)
	ring, err := c.makeRing()
	must(t, err)
	defer closeFile(&ring)
	defer c.ours.unmap()
	mem, free, err := allocations.alloc(1)
	must(t, err)
	defer free()
	for _, fd := range []int{ring, allocations.all[&mem[0]].fd} {
		readable, err := unix.Mmap(fd, 0, pageSize, unix.PROT_READ, unix.MAP_SHARED)
		must(t, err)
		_, mapErr := unix.Mmap(fd, 0, pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		_, writeErr := unix.Pwrite(fd, []byte{1}, 0)
		for what, err := range map[string]error{
			"map it writable": mapErr, "write it": writeErr, "shrink it": unix.Ftruncate(fd, 0), "grow it": unix.Ftruncate(fd, 1<<30),
			"make a mapping writable": unix.Mprotect(readable, unix.PROT_READ|unix.PROT_WRITE),
			"punch a hole":            unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, int64(pageSize)),
		} {
			if err == nil {
				t.Errorf("a holder of the file can %s", what)
			}
		}
		must(t, unix.Munmap(readable))
	}
}

func TestMappingShowsNothingWrittenAfterClose(t *testing.T) {
	allocations := new(regions)
	mem, free, err := allocations.alloc(6)
	must(t, err)
	theirs, err := unix.Mmap(allocations.all[&mem[0]].fd, 0, len(mem), unix.PROT_READ, unix.MAP_SHARED)
	must(t, err)
	copy(mem, "public")
	free()
	kept := string(mem)
	if copy(mem, "secret"); kept != "public" || string(theirs) != "public" {
		t.Errorf("the owner kept %q, and the neighbour sees %q", kept, theirs)
	}
	must(t, unix.Munmap(theirs))
}

func TestOnlyAnAdmittedNeighbourGetsAFile(t *testing.T) {
	from, to := linkedPair(t)
	mem, free, err := to.t.regions.alloc(8)
	must(t, err)
	defer free()
	r := &region.Region{Bytes: mem, Access: region.Read}
	to.t.cfg.Regions.Add(r)
	must(t, to.t.Register(r))
	for _, to.admitted = range []bool{false, true} {
		from.ask(r.Ref)
		to.poll(mono.Now())
		if from.readSocket(); from.reads.mappings[r.Ref].open() != to.admitted {
			t.Errorf("admitted is %v, and having the file is not", to.admitted)
		}
	}
}

func TestClosedRegionsLeaveNoMappings(t *testing.T) {
	count := func() int {
		maps, err := os.ReadFile("/proc/self/maps")
		must(t, err)
		return bytes.Count(maps, []byte("\n"))
	}
	before, allocations := count(), new(regions)
	for i := range 1000 {
		mem, free, err := allocations.alloc(1 + i*100)
		must(t, err)
		mem[0] = 1
		free()
	}
	for deadline := time.Now().Add(time.Minute); files.Load() > 0 && time.Now().Before(deadline); {
		runtime.GC()
	}
	if after := count(); files.Load() > 0 || after > before+100 {
		t.Errorf("%d files are held, and %d mappings have become %d", files.Load(), before, after)
	}
}

func TestSweepTakesOnlyDeadSockets(t *testing.T) {
	t.Chdir(t.TempDir()) // for a short path
	var live, dead meeting
	must(t, live.bind(socketPrefix+"00000000000000000000000000000000"))
	defer live.close()
	must(t, dead.bind(socketPrefix+"11111111111111111111111111111111"))
	closeFile(&dead.socket)
	if sweep("."); unix.Access(live.address, 0) != nil || unix.Access(dead.address, 0) == nil {
		t.Error("the live socket is gone, or the dead one is left")
	}
}

// FuzzReader gives the reader any control words and any ring, from any position.
// The fuzzer could not find the stamps, so each line that starts with an odd byte gets the right one.
func FuzzReader(f *testing.F) {
	for kind := range askRecord + 2 {
		for _, size := range []uint64{0, headerSize, headerSize + refSize, lineSize + 1, maxRecord, maxRecord + 1} {
			line := append(le.AppendUint64(nil, 1|uint64(kind)<<32|size<<40), make([]byte, lineSize-headerSize)...)
			f.Add(uint16(ringSize/lineSize-1), uint64(0), uint64(0), uint64(0), bytes.Repeat(line, 3))
		}
	}
	f.Add(uint16(0), ^uint64(0), ^uint64(0), uint64(stateAborted), []byte("garbage"))
	f.Fuzz(func(t *testing.T, line uint16, tail, head, state uint64, records []byte) {
		from, to, got := pair(t)
		start := uint64(line) * lineSize
		to.tail, to.told = start, start
		from.ours.tail.Store(tail)
		from.ours.head.Store(head)
		from.ours.state.Store(state)
		from.ours.sleep.Store(tail ^ head)
		ring := from.ours.at(start)
		for at, n := 0, copy(ring, records); at < n; at += lineSize {
			if ring[at]&1 != 0 {
				le.PutUint32(ring[at:], stamp(start+uint64(at)))
			}
		}
		for frame := make([]byte, transport.MaxFrame); to.head < 2*ringSize && to.Send(nil, frame); {
			if to.head > min(tail, to.head)+ringSize {
				t.Fatalf("with the tail at %d, the writer went on to %d", tail, to.head)
			}
		}
		to.tick(mono.Now())
		to.hungUp = true
		for polls := 0; got.ended == nil; polls++ {
			if to.poll(mono.Now()); polls > ringSize/lineSize {
				t.Fatal("the reader never ends")
			}
		}
		if read := to.tail - start; uint64(len(got.stream)) > read || read > uint64(len(records))+maxRecord {
			t.Errorf("%d bytes of records gave %d bytes in %d of the ring", len(records), len(got.stream), read)
		}
	})
}
