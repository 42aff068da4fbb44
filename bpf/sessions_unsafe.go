package bpf

import (
	"net/netip"
	"runtime"
	"sync/atomic"
	"unsafe"
)

// The layout is that of c/session.h, in the host's byte order.
const (
	// SessionChunk is the index under which an owner shares its session table,
	// and SessionTableSize the size of that chunk.
	SessionChunk     = 15
	SessionTableSize = int(unsafe.Sizeof(SessionTable{}))
	// BucketSessions is how many sessions fit whose ids have the same low bits.
	BucketSessions = 32

	buckets  = 512
	pageSize = 4096 // PAGE in c/memory.h
)

// SessionTable says whose packets the program may take. The owner of the port
// writes it, from one goroutine at a time and without a system call.
type SessionTable [buckets][BucketSessions]Session

// SessionTableAt views a chunk of SessionTableSize bytes as a table.
func SessionTableAt(chunk []byte) *SessionTable {
	return (*SessionTable)(unsafe.Pointer((*[SessionTableSize]byte)(chunk)))
}

// Session is an entry of the table. It also remembers the session's latest atomic,
// which one outside any table, such as the zero Session, does for the process alone.
type Session struct {
	id            uint64
	expiry        atomic.Uint64
	remote, local [16]byte
	ifindex       uint32
	port          uint16
	mac           [6]byte
	answers       bool
	hopLimit      uint8
	_             uint16

	// lock is held to write, and by the program to answer. The program never waits for it.
	lock       atomic.Uint64
	op, result uint64
	ipStart    [4]byte
	nextHop    [6]byte
	_          [30]byte
}

// Flow is how the kernel has lately carried a session's packets.
type Flow struct {
	// Packets come from Remote to Local, by the interface with Ifindex and MAC.
	Remote  netip.AddrPort
	Local   netip.Addr
	Ifindex int
	MAC     [6]byte
	// Answers lets the program reply by that interface. A reply goes to NextHop,
	// with HopLimit and the traffic class of an IP header that begins with IPStart.
	Answers  bool
	NextHop  [6]byte
	HopLimit uint8
	IPStart  [4]byte
}

// Add enters a session without a lease, which takes over the latest atomic of
// from. It returns nil if the id's bucket is full.
func (t *SessionTable) Add(id uint64, from *Session) *Session {
	s := t.search(id, 0)
	if s != nil {
		s.acquire()
		defer s.release()
		s.id, s.op, s.result = id, from.op, from.result
	}
	return s
}

// Find returns a session's entry, or nil.
func (t *SessionTable) Find(id uint64) *Session { return t.search(id, id) }

// search goes through id's bucket in the program's order.
func (t *SessionTable) search(id, holding uint64) *Session {
	if id == 0 {
		return nil
	}
	for i := range uint64(BucketSessions) {
		if s := &t[id>>1%buckets][(id>>32+i)%BucketSessions]; s.id == holding {
			return s
		}
	}
	return nil
}

func (s *Session) acquire() {
	for !s.lock.CompareAndSwap(0, 1) {
		runtime.Gosched()
	}
}

func (s *Session) release() { s.lock.Store(0) }

// Lease lets the program take the flow's packets until expiry, in nanoseconds
// of the host's monotonic clock. Once it returns, no other flow is answered.
func (s *Session) Lease(f Flow, expiry int64) {
	s.acquire()
	defer s.release()
	s.remote, s.port, s.local = f.Remote.Addr().As16(), f.Remote.Port(), f.Local.As16()
	s.ifindex, s.mac = uint32(f.Ifindex), f.MAC
	s.answers, s.nextHop, s.hopLimit, s.ipStart = f.Answers, f.NextHop, f.HopLimit, f.IPStart
	s.expiry.Store(uint64(expiry))
}

// Revoke ends the lease. Once it returns, the program answers nothing more.
func (s *Session) Revoke() {
	s.acquire()
	defer s.release()
	s.expiry.Store(0)
}

// Remove revokes the lease and frees the entry. What it returns has the latest atomic, for Add.
func (s *Session) Remove() *Session {
	s.acquire()
	defer s.release()
	s.expiry.Store(0)
	s.id = 0
	return &Session{op: s.op, result: s.result}
}

// Answers is the program's decision in Go, as far as the sender and the time decide. s may be nil.
func (s *Session) Answers(remote netip.AddrPort, now int64) bool {
	return s != nil && s.answers && s.remote == remote.Addr().As16() && s.port == remote.Port() && uint64(now) < s.expiry.Load()
}

// Once returns the result of the atomic numbered op, and calls apply for it unless
// the program or an earlier call has applied it. It reports false if op is older
// than the latest, or is new and apply is nil.
func (s *Session) Once(op uint64, apply func() uint64) (result uint64, ok bool) {
	s.acquire()
	defer s.release()
	if op > s.op && apply != nil {
		s.result, s.op = apply(), op
	}
	return s.result, op == s.op
}
