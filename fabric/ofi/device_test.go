//go:build ofi && linux && cgo

package ofi

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

func eachProvider(t *testing.T, sides ...func(*side)) {
	t.Parallel()
	for _, name := range []string{rxm, "ofi:sockets"} {
		t.Run(name, func(t *testing.T) { run(t, name, sides...) })
	}
}

func TestOffsetAddressing(t *testing.T) { eachProvider(t, target, visitor) }

func TestOpenSaysWhatIsWrong(t *testing.T) {
	run(t, "gni", func(s *side) {
		openFails(s, fabric.ErrUnsupported, "libfabric.so", "tcp;ofi_rxm", "gni last shipped in libfabric 1.20")
		for _, c := range []struct {
			cfg   fabric.Config
			kind  error
			words string
		}{
			{fabric.Config{Backend: "ofi:nosuch"}, fabric.ErrUnsupported, "sockets"},
			{fabric.Config{Backend: "ofi:"}, fabric.ErrInvalid, "PROVIDER"},
			{fabric.Config{Backend: "ofi:udp;ofi_rxd"}, fabric.ErrUnsupported, "atomics"},
			{fabric.Config{Backend: rxm, Device: "nosuch0"}, fabric.ErrInvalid, "nosuch0"},
			{fabric.Config{Backend: rxm, Options: map[string]string{"cookie": "1"}}, fabric.ErrInvalid, "it has auth-only, mr"},
			{fabric.Config{Backend: rxm, Options: map[string]string{"mr": "odd"}}, fabric.ErrInvalid, "auto or basic"},
		} {
			s.Config = c.cfg
			openFails(s, c.kind, c.words)
		}
	}, func(s *side) {
		s.Must(os.Setenv(libraryVariable, "/nowhere/libfabric.so.1"))
		openFails(s, fabric.ErrUnsupported, "/nowhere/libfabric.so.1", "install libfabric")
	})
}

func TestGoKeepsItsSignalHandlers(t *testing.T) {
	run(t, rxm, func(s *side) {
		s.Open()
		defer func() {
			if _, ok := recover().(runtime.Error); !ok {
				s.Error("a nil pointer did not panic")
			}
		}()
		s.Log(*new(atomic.Pointer[int]).Load())
	})
}

func TestProvidersMustMatch(t *testing.T) {
	run(t, rxm, target, func(s *side) {
		s.Config.Backend = "ofi:sockets"
		dialFails(s, fabric.ErrRefused, `"tcp;ofi_rxm"`, `"sockets"`)
	})
}

// Version 1 quotes the provider's name from such an answer, and nothing from one of wrongVersion.
func TestVersion1IsRefusedByName(t *testing.T) {
	run(t, rxm, target, func(s *side) {
		old := (&greeting{version: 1, title: "tcp;ofi_rxm"}).encode()
		conn, err := net.Dial("tcp", s.Address(0))
		s.Must(err)
		_, err = conn.Write(old)
		s.Must(err)
		answer, err := readGreeting(conn)
		s.Must(err)
		multiproc.Equal(s, "the verdict", answer.verdict, wrongProvider)
		wantWords(s.TB, answer.title, "version 1", "version 2")

		listener, err := net.Listen("tcp", "127.0.0.1:0")
		s.Must(err)
		go func() {
			if conn, err := listener.Accept(); err == nil {
				_, _ = conn.Write(old)
			}
		}()
		s.Open()
		_, err = s.E.Connect(s.Ctx, listener.Addr().String(), nil)
		s.Fails(err, fabric.ErrRefused, "version 1", "version 2")
	})
}

func TestSecretAuthenticatesIfAccepted(t *testing.T) {
	with := func(secret string, part func(*side)) func(*side) {
		return func(s *side) {
			s.Config.Secret, s.Config.Options = []byte(strings.Repeat(secret, 8)), map[string]string{"auth-only": "true"}
			part(s)
		}
	}
	run(t, rxm, with("right", target), func(s *side) {
		with("wrong", func(s *side) { dialFails(s, fabric.ErrAuth, "different Secret") })(s)
		with("right", (*side).Open)(s)
		visitor(s)
		multiproc.Equal(s, "Encrypted", s.E.Limits().Encrypted, false)
	})
}

func TestBothFamiliesReachAWildcard(t *testing.T) {
	eachProvider(t, func(s *side) {
		s.Config.Listen = ":0"
		iface, err := net.InterfaceByName(lab.Interface)
		s.Must(err)
		addrs, err := iface.Addrs()
		s.Must(err)
		for _, a := range addrs {
			if ip := a.(*net.IPNet).IP; ip.To4() == nil && ip.IsGlobalUnicast() {
				s.Say("IPv6", ip.String())
			}
		}
		target(s)
	}, func(s *side) {
		visitor(s)
		_, port, _ := net.SplitHostPort(s.Address(0))
		exercise(s, s.Connect(net.JoinHostPort(multiproc.Hear[string](s, "IPv6"), port), nil))
		s.Config.Device = lab.Interface // which binds to IPv4
		s.Open()
		visitor(s)
	})
}

func TestStrangersAtTheBootstrapPort(t *testing.T) {
	run(t, rxm, target, func(s *side) {
		short := greeting{version: version, title: "tcp;ofi_rxm", name: []byte{2}}
		for _, bytes := range [][]byte{[]byte("GET / HTTP/1.1\r\n\r\n"), short.encode(), (&greeting{}).encode()} {
			conn, err := net.Dial("tcp", s.Address(0))
			s.Must(err)
			_, err = conn.Write(bytes)
			s.Must(err)
			if g, err := readGreeting(conn); err == nil && (g.verdict == welcome || len(g.name) > 0) {
				s.Errorf("%q was answered with %+v", bytes, g)
			}
			conn.Close()
		}
		visitor(s)

		other, err := net.Listen("tcp", "127.0.0.1:0")
		s.Must(err)
		go func() {
			if conn, err := other.Accept(); err == nil {
				_, _ = io.WriteString(conn, "SSH-2.0-something\r\n")
			}
		}()
		_, err = s.E.Connect(s.Ctx, other.Addr().String(), nil)
		s.Fails(err, fabric.ErrRefused, "did not greet")
	})
}

// rxm says "try again" for ever here.
func TestFabricBlockedBehindAnOpenBootstrap(t *testing.T) {
	labtest.NeedTool(t, "nft")
	eachProvider(t, func(s *side) {
		s.Config.Listen = net.JoinHostPort(s.IP, fmt.Sprint(fabric.DefaultPort))
		rule := fmt.Sprintf("table inet t { chain c { type filter hook input priority 0; tcp dport != %d drop; }; }", fabric.DefaultPort)
		s.Must(exec.Command("nft", rule).Run())
		target(s)
	}, func(s *side) {
		timeout := 2 * s.ShortTimeout()
		s.Config.PeerTimeout = timeout
		s.Open()
		addr := netip.MustParseAddrPort(s.Address(0))
		s.Within(timeout, "the attempt", func() {
			_, err := s.E.Connect(s.Ctx, addr.String(), nil)
			s.Fails(err, fabric.ErrUnreachable)
			s.Log(err)
		})
	})
}

func descriptors(s *side) int {
	open, err := os.ReadDir("/proc/self/fd")
	s.Must(err)
	return len(open)
}

// Each new link meets the provider's connection of the last as that is closed.
func TestReconnectingLeavesNothing(t *testing.T) {
	eachProvider(t, target, func(s *side) {
		visitor(s)
		s.Must(s.E.Close())
		before := descriptors(s)
		s.Open()
		idle := s.E.Stats().Buffered
		for range s.Count(60) {
			p := s.Dial()
			s.FetchAdd(p, s.Key("words"), 0, 1)
			s.Must(p.Close())
		}
		s.Eventually("the buffers are back", func() bool { return s.E.Stats().Buffered == idle })
		s.Must(s.E.Close())
		multiproc.Equal(s, "the number of descriptors", descriptors(s), before)
	})
}

// Links to one peer share the provider's connection.
func TestClosingABusyLinkSparesItsSibling(t *testing.T) {
	eachProvider(t, target, func(s *side) {
		kept, data := s.Dial(), make([]byte, targetSize)
		for range 5 {
			p := s.Dial()
			s.Must(p.Write(s.Ctx, s.Key("bytes"), 0, data))
			for range 16 {
				s.Q.Post(fabric.Op{Kind: fabric.OpWrite, Peer: p, Key: s.Key("bytes"), Buf: data})
			}
			s.Must(p.Close())
			s.Take(16)
			exercise(s, kept)
		}
	})
}

// All links share gni's queue of 500, which these would fill.
func TestStalledPeersStarveNoOther(t *testing.T) {
	playStrict(t, "gni", target, func(s *side) {
		s.Listen()
		s.Share("stalled", make([]byte, 8), multiproc.All)
	}, func(s *side) {
		healthy, key := s.Dial(), s.Key("stalled")
		var ops []fabric.Op
		for range 12 {
			p := s.Connect(s.Address(1), nil)
			s.FetchAdd(p, key, 0, 1)
			for range 100 {
				ops = append(ops, fabric.Op{Kind: fabric.OpFetchAdd, Peer: p, Key: key})
			}
		}
		s.Pause(1)
		s.Q.Post(ops...)
		exercise(s, healthy)
		s.Resume(1)
		s.Succeed(len(ops))
	})
}

// The provider's connection is neither silent nor closed.
func TestHalfAWriteThatTricklesInIsNotFinished(t *testing.T) {
	eachProvider(t, func(s *side) {
		s.ShortTimeout()
		mem := make([]byte, transferWindow)
		s.Listen()
		s.Share("key", mem, multiproc.All)
		p := s.Accept()
		s.Await("writing")
		s.Connect(s.Address(2), nil) // keeps the provider working
		_ = p.Close()                // the write may keep it from being confirmed
		<-p.Done()
		clear(mem)
		s.Linger()
		s.Linger()
		s.Same("the memory", mem, make([]byte, len(mem)))
		s.Say("checked")
	}, func(s *side) {
		p, key := s.Dial(), s.Key("key")
		s.FetchAdd(p, key, 0, 0)
		s.Dial()
		s.Must(exec.Command("tc", "qdisc", "add", "dev", lab.Interface, "root", "tbf", "rate", "500kbit", "burst", "4k", "latency", "20ms").Run())
		s.Q.Post(fabric.Op{Kind: fabric.OpWrite, Peer: p, Key: key, Buf: multiproc.Pattern(1, int(key.Len()))})
		s.Say("writing")
		s.Await("checked")
	}, (*side).Listen)
}

// TCP doubles its wait, so it repeats a segment long after such an outage has ended.
func TestOutageOfMostOfPeerTimeout(t *testing.T) {
	t.Parallel()
	for _, name := range []string{rxm, "ofi:sockets"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			multiproc.Run(t, multiproc.Setup{Backend: name, Lab: true}, multiproc.Test{Cuts: true, Sides: multiproc.Sides{func(s *side) {
				timeout := s.ShortTimeout()
				s.Open()
				p := s.Connect(s.Address(1), nil)
				s.Ping(p)
				s.Cut(1)
				time.Sleep(timeout * 85 / 100) // cutting and mending take time too
				s.Mend()
				exercise(s, p)
			}, func(s *side) {
				s.ShortTimeout()
				target(s)
			}}})
		})
	}
}

// A provider in software checks a write's key once, as it begins to arrive.
func TestHalfAWriteToAClosedRegionIsNotFinished(t *testing.T) {
	eachProvider(t, func(s *side) {
		s.Config.PeerTimeout = 3 * s.ShortTimeout()
		mem := make([]byte, 2*transferWindow)
		s.Listen()
		r := s.Share("key", mem, multiproc.All)
		s.Share("other", make([]byte, 8), multiproc.All)
		s.Await("stalled")
		s.Must(r.Close())
		clear(mem)
		s.Resume(1)
		s.Await("back")
		s.Linger()
		s.Same("the memory", mem, make([]byte, len(mem)))
	}, func(s *side) {
		s.Must(os.WriteFile("/proc/sys/net/ipv4/tcp_wmem", []byte("4096 16384 16384"), 0)) // this namespace's
		p, key := s.Dial(), s.Key("key")
		s.FetchAdd(p, key, 0, 0)
		s.Pause(0)
		s.Q.Post(fabric.Op{Kind: fabric.OpWrite, Peer: p, Key: key, Buf: multiproc.Pattern(1, int(key.Len()))})
		s.Linger()
		s.Say("filled")
		s.Fails(s.Take(1)[0].Err, rma.ErrBadKey)
		s.FetchAdd(p, s.Key("other"), 0, 0) // keeps the provider working
		s.Say("back")
	}, func(s *side) {
		s.Await("filled")
		s.Pause(1)
		s.Resume(0)
		s.Linger()
		s.Say("stalled")
	})
}

// The kernel goes on sending what a dead process had written to its socket.
func TestHalfAWriteOfAKilledPeerIsNotFinished(t *testing.T) {
	eachProvider(t, func(s *side) {
		mem := make([]byte, transferWindow)
		s.Listen()
		s.Share("key", mem, multiproc.All)
		p := s.Accept()
		s.Connect(s.Address(2), nil) // keeps the provider working
		s.Say("ready")
		s.Await("writing")
		s.Kill(1)
		s.Fails(s.Ended(p), fabric.ErrPeerLost)
		clear(mem)
		s.Linger()
		s.Linger()
		s.Same("the memory", mem, make([]byte, len(mem)))
	}, func(s *side) {
		s.Must(os.WriteFile("/proc/sys/net/ipv4/tcp_wmem", []byte("4096 4194304 4194304"), 0)) // this namespace's
		p, key := s.Dial(), s.Key("key")
		s.FetchAdd(p, key, 0, 0)
		s.Await("ready")
		s.Must(exec.Command("tc", "qdisc", "add", "dev", lab.Interface, "root", "tbf", "rate", "4mbit", "burst", "4k", "latency", "20ms").Run())
		s.Q.Post(fabric.Op{Kind: fabric.OpWrite, Peer: p, Key: key, Buf: multiproc.Pattern(1, int(key.Len()))})
		s.Linger()
		s.Say("writing")
		s.Await("never")
	}, (*side).Listen)
}
