package neighbours

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/stream"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/rma"
)

func TestMain(m *testing.M) { multiproc.Main(m, 4) }

type side = multiproc.Side

const mib = multiproc.MiB

var (
	loopback   = []multiproc.Setup{{Name: "auto", Backend: "auto"}}
	namespaces = []multiproc.Setup{{Name: "auto", Backend: "auto", Lab: true}}
)

func run(t *testing.T, sides ...func(*side)) {
	multiproc.RunAll(t, loopback, multiproc.Test{Sides: sides})
}

func expectPath(s *side, p *fabric.Peer, link, why string) {
	s.Helper()
	s.Eventually("the path is "+link+", because "+why, func() bool {
		path := p.Path()
		return path.Send == link && strings.Contains(path.Why, why) && (why != "" || path.Why == "")
	})
}

func echo(s *side) {
	s.Listen()
	s.Echo()
}

func TestPathFollowsBothSidesWishes(t *testing.T) {
	off := fabric.Config{Options: map[string]string{"shm": "off"}}
	for name, c := range map[string]struct {
		listener, dialer             fabric.Config
		link, listenerWhy, dialerWhy string
	}{
		"default":       {link: "shm"},
		"insisting":     {dialer: fabric.Config{Backend: "shm"}, link: "shm"},
		"listener off":  {listener: off, link: "udp", listenerWhy: "this side declines", dialerWhy: "the peer declines"},
		"dialer on udp": {dialer: fabric.Config{Backend: "udp"}, link: "udp", listenerWhy: "the peer declines", dialerWhy: "udp"},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(s *side) {
				s.Config.Backend, s.Config.Options = c.listener.Backend, c.listener.Options
				echo(s)
				expectPath(s, s.Accept(), c.link, c.listenerWhy)
			}, func(s *side) {
				s.Config.Backend, s.Config.Options = c.dialer.Backend, c.dialer.Options
				p := s.Dial()
				s.Ping(p)
				expectPath(s, p, c.link, c.dialerWhy)
				multiproc.Equal(s, "having sent records", p.Stats().SentSHM > 0, c.link == "shm")
			})
		})
	}
}

func TestInsistingSideRefusesTheNetwork(t *testing.T) {
	for _, backends := range [][2]string{{"shm", "udp"}, {"udp", "shm"}} {
		t.Run(backends[0], func(t *testing.T) {
			run(t, func(s *side) {
				s.Config.Backend = backends[0]
				s.Listen()
			}, func(s *side) {
				s.Config.Backend = backends[1]
				s.Open()
				_, err := s.E.Connect(s.Ctx, s.Address(0), nil)
				s.Fails(err, fabric.ErrUnsupported, `"shm"`, "declines")
			})
		})
	}
}

func TestBadOptionsAreRefused(t *testing.T) {
	for backend, option := range map[string]string{"auto": "maybe", "shm": "off", "udp": "on"} {
		if _, err := fabric.Open(fabric.Config{Backend: backend, Options: map[string]string{"shm": option}}); !errors.Is(err, fabric.ErrInvalid) {
			t.Errorf("%s with shm=%s: %v", backend, option, err)
		}
	}
}

func TestOneServerTakesBothPaths(t *testing.T) {
	dialer := func(link string) func(*side) {
		return func(s *side) {
			p := s.Dial()
			s.Say(link)
			s.Eventually("both dialers are there, and the path is "+link, func() bool {
				s.Ping(p)
				return s.Heard("shm") && s.Heard("xdp") && p.Path().Send == link && p.Path().Receive == link
			})
		}
	}
	multiproc.RunAll(t, namespaces, multiproc.Test{Hosts: []int{0, 0, 1}, Sides: multiproc.Sides{echo, dialer("shm"), dialer("xdp")}})
}

func TestNamespacesShareMemoryOnlyThroughOneDirectory(t *testing.T) {
	for name, c := range map[string]struct{ listener, dialer, link, why string }{
		"neither":   {"", "", "xdp", ""},
		"one":       {"", "/a", "xdp", "the peer has no XFAB_SHM_DIR"},
		"different": {"/a", "/b", "xdp", "must be the same directory"},
		"missing":   {"/c", "/c", "xdp", "no such file"},
		"same":      {"/a", "/a", "shm", ""},
	} {
		use := func(s *side, directory string, user int) {
			if directory != "" {
				s.Must(os.Setenv("XFAB_SHM_DIR", multiproc.Hear[string](s, "root")+directory))
			}
			if c.link == "shm" {
				s.Must(syscall.Setuid(user))
			}
		}
		t.Run(name, func(t *testing.T) {
			multiproc.RunAll(t, namespaces, multiproc.Test{Sides: multiproc.Sides{func(s *side) {
				use(s, c.listener, 60001)
				echo(s)
			}, func(s *side) {
				use(s, c.dialer, 60002)
				p := s.Dial()
				s.Ping(p)
				expectPath(s, p, c.link, c.why)
				s.Say("connected")
			}, func(s *side) {
				root, err := os.MkdirTemp("", "shm") //nolint:usetesting // the test's own has too long a path
				s.Must(err)
				defer os.RemoveAll(root)
				s.Must(errors.Join(os.Chmod(root, 0o755), os.Mkdir(root+"/a", 0), os.Mkdir(root+"/b", 0o700), os.Chmod(root+"/a", os.ModeSticky|0o777)))
				s.Say("root", root)
				s.Await("connected")
				s.Must(errors.Join(os.Remove(root+"/a"), os.Remove(root+"/b"))) // only if they are empty
			}}})
		})
	}
}

func TestPastALimitPeersTakeTheNetwork(t *testing.T) {
	for why, limit := range map[string]func(*side){
		"Config.Budget": func(s *side) { s.Config.Budget = mib },
		"descriptors":   func(s *side) { s.Must(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 48, Max: 48})) },
	} {
		for limited, who := range []string{"the peer", "this side"} {
			t.Run(why+" of "+who, func(t *testing.T) {
				sides := multiproc.Sides{echo, func(s *side) {
					var links []string
					var p *fabric.Peer
					for range 50 {
						p = s.Dial()
						s.Ping(p)
						links = append(links, p.Path().Send)
					}
					multiproc.Equal(s, "the links", strings.Join(slices.Compact(links), " "), "shm udp")
					expectPath(s, p, "udp", who)
					expectPath(s, p, "udp", why)
					s.Must(s.E.Peers()[0].Close())
					s.Eventually("the place is free again", func() bool { return s.Dial().Path().Send == "shm" })
				}}
				unlimited := sides[limited]
				sides[limited] = func(s *side) {
					limit(s)
					unlimited(s)
				}
				run(t, sides...)
			})
		}
	}
}

func TestRegionsLeaveTheProgramItsDescriptors(t *testing.T) {
	const regions = 200
	run(t, func(s *side) {
		s.Must(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: 128}))
		s.Listen()
		var keys []rma.Key
		for i := range regions {
			keys = append(keys, allocFilled(s, i, 100).Key())
		}
		if n := descriptors(s); n > 40 {
			s.Errorf("%d descriptors are in use", n)
		}
		s.Say("keys", keys)
	}, func(s *side) {
		p := s.Dial()
		for i, key := range multiproc.Hear[[]rma.Key](s, "keys") {
			expectRead(s, p, key, i)
			expectRead(s, p, key, i)
		}
		if direct := p.Stats().Direct; direct == 0 || direct >= regions {
			s.Errorf("%d of %d regions were mapped", direct, regions)
		}
	})
}

func TestStreamsShareMemoryUnasked(t *testing.T) {
	want := multiproc.Pattern(1, mib)
	run(t, func(s *side) {
		s.Listen()
		l, err := stream.Listen(s.E, "bytes")
		s.Must(err)
		s.Say("listening")
		conn, err := l.Accept()
		s.Must(err)
		_, err = conn.Write(want)
		s.Must(errors.Join(err, conn.Close()))
	}, func(s *side) {
		s.Open()
		s.Await("listening")
		conn, err := stream.Dial(s.Ctx, s.E, s.Address(0)+"/bytes")
		s.Must(err)
		var got bytes.Buffer
		_, err = got.ReadFrom(conn)
		s.Must(err)
		s.Same("the stream", got.Bytes(), want)
		multiproc.Equal(s, "the path", conn.(*stream.Conn).Path().Send, "shm")
	})
}
