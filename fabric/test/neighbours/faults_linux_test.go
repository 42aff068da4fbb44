package neighbours

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/rma"
)

func allocFilled(s *side, seed, size int) *rma.Region {
	r, err := s.E.Alloc(size, multiproc.All)
	s.Must(err)
	copy(r.Bytes(), multiproc.Pattern(seed, size))
	return r
}

func expectRead(s *side, p *fabric.Peer, key rma.Key, seed int) {
	s.Helper()
	buf := make([]byte, key.Len())
	s.Must(p.Read(s.Ctx, key, 0, buf))
	s.Same("what was read", buf, multiproc.Pattern(seed, len(buf)))
}

func descriptors(s *side) int {
	open, err := os.ReadDir("/proc/self/fd")
	s.Must(err)
	return len(open)
}

// mappings returns the process's mappings whose line has all the words, as start and end.
func mappings(s *side, words ...string) (found [][2]int64) {
	maps, err := os.ReadFile("/proc/self/maps")
	s.Must(err)
	for line := range strings.Lines(string(maps)) {
		var m [2]int64
		_, err := fmt.Sscanf(line, "%x-%x", &m[0], &m[1])
		all := err == nil
		for _, word := range words {
			all = all && strings.Contains(line, word)
		}
		if all {
			found = append(found, m)
		}
	}
	return found
}

func TestAllocatedMemoryIsReadWithoutItsOwner(t *testing.T) {
	run(t, func(s *side) {
		s.Listen()
		r := allocFilled(s, 1, mib+5)
		s.Say("key", r.Key())
		s.Await("read")
		s.Must(r.Close())
		s.Say("closed")
	}, func(s *side) {
		s.ShortTimeout()
		p, key := s.Dial(), s.Key("key")
		expectRead(s, p, key, 1)
		s.Pause(0)
		expectRead(s, p, key, 1)
		part := make([]byte, 9)
		s.Must(p.Read(s.Ctx, key, mib-4, part))
		s.Same("the end", part, multiproc.Pattern(1, mib+5)[mib-4:])

		buf := make([]byte, mib)
		for id := range uint64(3) {
			s.Q.Post(fabric.Op{Kind: fabric.OpRead, ID: id, Peer: p, Key: key, Buf: buf})
		}
		cancelled := s.Q.Cancel(1)
		for _, c := range s.Take(3) {
			if c.Err != nil && (c.ID != 1 || !cancelled || !errors.Is(c.Err, context.Canceled)) {
				s.Errorf("read %d: %v", c.ID, c.Err)
			}
		}
		s.Resume(0)
		multiproc.Equal(s, "the writable mappings of the region", len(mappings(s, "xfab-region", " rw")), 0)
		multiproc.Equal(s, "the mappings of the region", len(mappings(s, "xfab-region")), 1)
		s.Say("read")
		s.Await("closed")
		s.Refused(p.Read(s.Ctx, key, 0, part), rma.ErrBadKey)
		s.Eventually("the region is unmapped", func() bool { return len(mappings(s, "xfab-region")) == 0 })
	})
}

func TestWrongKeyMapsNothing(t *testing.T) {
	run(t, func(s *side) {
		s.Listen()
		s.Say("key", allocFilled(s, 1, 100).Key())
	}, func(s *side) {
		p, b := s.Dial(), s.Key("key").Bytes()
		b[len(b)-1] ^= 1
		key, err := rma.ParseKey(b)
		s.Must(err)
		for range 3 {
			s.Refused(p.Read(s.Ctx, key, 0, make([]byte, 8)), rma.ErrBadKey)
		}
		multiproc.Equal(s, "the mappings of the region", len(mappings(s, "xfab-region")), 0)
	})
}

// exercise runs every kind of transfer until one fails, and returns why.
func exercise(ctx context.Context, p *fabric.Peer, key rma.Key) (err error) {
	for buf := multiproc.Pattern(2, int(key.Len())); err == nil; {
		part := buf[:rand.IntN(len(buf))>>rand.IntN(16)]
		_, err = p.FetchAdd(ctx, key, 0, 1)
		err = errors.Join(err, p.Write(ctx, key, 0, part), p.Read(ctx, key, 0, part), p.Send(ctx, 0, part))
	}
	return err
}

// serve shares a region under the side's number, and takes every message.
func serve(s *side) {
	s.Listen()
	s.Say(multiproc.Name("key", s.Index), allocFilled(s, 1, mib).Key())
	go func(e *fabric.Endpoint) {
		for buf := make([]byte, mib); ; {
			if _, err := e.Recv(s.Ctx, fabric.Match{}, buf); errors.Is(err, fabric.ErrClosed) || s.Ctx.Err() != nil {
				return
			}
		}
	}(s.E)
}

// No timeout ends these peers, and each dies at another moment, also of a new connection.
func TestKilledNeighbourFailsAtOnceAndLeavesNothing(t *testing.T) {
	const victims = 6
	sides := multiproc.Sides{func(s *side) {
		s.Config.PeerTimeout = time.Hour
		s.Open()
		before := 0
		for victim := 1; victim <= victims; victim++ {
			key, addr := s.Key(multiproc.Name("key", victim)), s.Address(victim)
			p, failed := s.Connect(addr, nil), make(chan error, 2)
			go func() { failed <- exercise(s.Ctx, p, key) }()
			go func() {
				for {
					if p, err := s.E.Connect(s.Ctx, addr, nil); err != nil {
						failed <- nil
						return
					} else if p.Close() != nil {
						s.Error("a connection without messages lost some")
					}
				}
			}()
			time.Sleep(rand.N(5 * time.Millisecond))
			s.Kill(victim)
			s.Within(0, "noticing the death", func() { s.Fails(s.Ended(p), fabric.ErrPeerLost, "has ended") })
			if err := errors.Join(<-failed, <-failed); !errors.Is(err, fabric.ErrPeerLost) {
				s.Errorf("the operations ended with %v", err)
			}
			s.Eventually("its pages and descriptors are let go of", func() bool {
				return len(mappings(s, "memfd:xfab-")) == 0 && (victim == 1 || descriptors(s) <= before)
			})
			before = descriptors(s)
		}
	}}
	for range victims {
		sides = append(sides, func(s *side) {
			s.Config.PeerTimeout = time.Hour
			serve(s)
		})
	}
	run(t, sides...)
}

func TestWriterThatResumesAfterDoneChangesNothing(t *testing.T) {
	run(t, func(s *side) {
		timeout := s.ShortTimeout()
		p, mem := s.Accept(), make([]byte, 16*mib)
		s.Share("key", mem, rma.Write)
		s.Await("writing")
		s.Pause(1)
		s.Within(timeout, "giving the peer up", func() { s.Fails(s.Ended(p), fabric.ErrPeerLost) })
		clear(mem)
		s.Resume(1)
		s.Await("stopped")
		s.Same("the memory", mem, make([]byte, len(mem)))
	}, func(s *side) {
		p, key, data := s.Dial(), s.Key("key"), multiproc.Pattern(1, 16*mib)
		err := p.Write(s.Ctx, key, 0, data)
		for s.Say("writing"); err == nil; {
			err = p.Write(s.Ctx, key, 0, data)
		}
		s.Fails(err, fabric.ErrPeerLost)
		s.Say("stopped")
	})
}

// mapAgain returns a second mapping of a ring's file, which outlasts the connection.
func mapAgain(s *side, m [2]int64) []byte {
	size := os.Getpagesize() + 256<<10
	at, _, errno := unix.Syscall6(unix.SYS_MREMAP, uintptr(m[0]), 0, uintptr(size), unix.MREMAP_MAYMOVE, 0, 0)
	if errno != 0 {
		s.Fatal(errno)
	}
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&at)), size)
}

// Side 1 is a program with a wild pointer: it overwrites its own rings while it uses them.
func TestScribblingNeighbourCostsOnlyItself(t *testing.T) {
	run(t, func(s *side) {
		s.Config.PeerTimeout = time.Second
		serve(s)
		s.Echo()
		mem := multiproc.Pattern(3, 3*mib)
		s.Share("middle", mem[mib:2*mib], multiproc.All)
		other := allocFilled(s, 4, mib)
		s.Await("scribbled")
		s.Same("the memory before the region", mem[:mib], multiproc.Pattern(3, mib))
		s.Same("the memory after the region", mem[2*mib:], multiproc.Pattern(3, 3*mib)[2*mib:])
		s.Same("a region whose key it lacks", other.Bytes(), multiproc.Pattern(4, mib))
	}, func(s *side) {
		key, random := s.Key("middle"), rand.NewChaCha8([32]byte{})
		for round := range s.Count(24) {
			p := s.Dial()
			pages := mapAgain(s, mappings(s, "xfab-ring", " rw")[0])
			ended := make(chan error)
			go func() { ended <- exercise(s.Ctx, p, key) }()
			for noise := make([]byte, 8<<(round%12)); p.Err() == nil && s.Ctx.Err() == nil; time.Sleep(50 * time.Microsecond) {
				_, _ = random.Read(noise)
				copy(pages[rand.IntN(len(pages))>>rand.IntN(12):], noise)
			}
			s.Must(unix.MunmapPtr(unsafe.Pointer(&pages[0]), uintptr(len(pages))))
			if err := <-ended; err == nil {
				s.Error("nothing failed")
			}
		}
		s.Say("scribbled")
	}, func(s *side) {
		for p := s.Dial(); !s.Heard("scribbled"); time.Sleep(time.Millisecond) {
			s.Ping(p)
		}
	})
}

func TestSixtyFourNeighbours(t *testing.T) {
	n := 64
	if testing.Short() {
		n = 8
	}
	var sides multiproc.Sides
	for range n {
		sides = append(sides, func(s *side) {
			meet := func(stage string) {
				s.Say(multiproc.Name(stage, s.Index))
				for other := range n {
					s.Await(multiproc.Name(stage, other))
				}
			}
			s.Listen()
			before := descriptors(s)
			meet("listening")
			s.Go(s.Index, func(other int) { s.Connect(s.Address(other), nil) })
			meet("connected")
			peers, buf := s.E.Peers(), make([]byte, 64)
			multiproc.Equal(s, "the number of peers", len(peers), n-1)
			for round := range uint64(5) {
				for _, p := range peers {
					s.Send(p, round, buf)
				}
				for _, p := range peers {
					s.Expect(fabric.Match{From: p, Tag: round}, buf)
					multiproc.Equal(s, "the path", p.Path().Send, "shm")
				}
			}
			multiproc.Equal(s, "the descriptors for the neighbours and their epoll", descriptors(s)-before, n)
			meet("exchanged")
			// One of 64 that spin on two cores would get three times as much.
			s.Eventually("an idle process takes under 1% of a core", func() bool {
				start := bench.CPUTime()
				time.Sleep(time.Second)
				used := bench.CPUTime() - start
				if s.Index == 0 {
					s.Logf("an idle second took %v", used)
				}
				return used < 10*time.Millisecond
			})
			meet("measured")
		})
	}
	multiproc.Run(t, loopback[0], multiproc.Test{Sides: sides})
}
