//go:build ofi && linux && cgo

package ofi

import (
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestParseCookie(t *testing.T) {
	for text, want := range map[string]uint32{"0": 0, "010": 10, " 0XaB12cd34\r\n": 0xab12cd34, "4294967295": 1<<32 - 1, "-1": 1<<32 - 1} {
		if got, ok := parseCookie(text); !ok || got != want {
			t.Errorf("%q is %#x, %v", text, got, ok)
		}
	}
	for _, text := range []string{"", "0x", "ab12", "4294967296", "0x100000000", "-2147483649", "1:2"} {
		if _, ok := parseCookie(text); ok {
			t.Errorf("%q was taken", text)
		}
	}
}

func withOptions(options map[string]string, part func(*side)) func(*side) {
	return func(s *side) {
		s.Config.Options = options
		part(s)
	}
}

func withCookie(cookie string, part func(*side)) func(*side) {
	return withOptions(map[string]string{optionCookie: cookie}, part)
}

func TestSeparateJobsShareACookie(t *testing.T) {
	playStrict(t, "gni", withCookie("0x10000", target), func(s *side) {
		usual := s.Config.PeerTimeout
		s.Config.PeerTimeout = 2 * s.ShortTimeout()
		dialFails(s, fabric.ErrUnreachable, "cookie=N") // with the job's own, which is not known
		s.Config.PeerTimeout = usual
		s.Must(os.Setenv(cookieVariable, "65536:131072"))
		s.Open()
		visitor(s)
		withCookie("131072", func(s *side) { dialFails(s, fabric.ErrAuth, "different gni cookie", "cookie=N") })(s)
		withCookie("0xbad", func(s *side) { openFails(s, fabric.ErrAuth, "was not given", "the option cookie") })(s)
		withCookie("chocolate", func(s *side) { openFails(s, fabric.ErrInvalid, "32-bit") })(s)
	})
}

func TestOneJobNeedsNoCookie(t *testing.T) { playStrict(t, "gni", target, visitor) }

func TestRegistrationModesOfCXI(t *testing.T) { playStrict(t, "ofi:cxi", target, visitor) }

func TestCachedRegistrationsAreNotGivenRegions(t *testing.T) {
	playStrict(t, "ofi:cxi", func(s *side) {
		s.Must(os.Setenv("FI_MR_CACHE_MAX_COUNT", "1024"))
		target(s)
		wantWords(s.TB, s.Accept().Path().Why, "FI_MR_CACHE_MAX_COUNT=0")
		s.Say("seen")
	}, func(s *side) {
		visitor(s)
		s.Await("seen")
	})
}

func TestSeparateJobsShareAVNI(t *testing.T) {
	type options = map[string]string
	playStrict(t, "ofi:cxi", withOptions(options{"vni": "7"}, target), func(s *side) {
		dialFails(s, fabric.ErrAuth, "different VNI", "vni=N") // with the job's own
		withOptions(options{"vni": "7", "service": "5"}, (*side).Open)(s)
		visitor(s)
		withOptions(options{"vni": "2989"}, func(s *side) { openFails(s, fabric.ErrAuth, "VNI 2989", "service 5") })(s)
		withOptions(options{"service": "6"}, func(s *side) { openFails(s, fabric.ErrAuth, "VNI 100", "service 6") })(s)
		withOptions(options{"vni": "65536"}, func(s *side) { openFails(s, fabric.ErrInvalid, "65535") })(s)
	})
}

func TestEFASurvivesAFailedReply(t *testing.T) {
	playStrict(t, "ofi:efa", target, func(s *side) {
		visitor(s)
		multiproc.Equal(s, "provider_error", s.E.Stats().Drops["provider_error"], 1)
	})
}

// loseStalledPeer leaves sends with the provider that never complete.
func loseStalledPeer(s *side) (idle int) {
	stall := filepath.Join(s.TempDir(), "stall")
	s.Must(os.Setenv("STRICT_STALL", stall))
	s.ShortTimeout()
	s.Open()
	idle = s.E.Stats().Buffered
	p := s.Dial()
	s.Ping(p)
	s.Must(os.WriteFile(stall, nil, 0o600))
	s.Fails(s.Ended(p), fabric.ErrPeerLost)
	s.Must(os.Remove(stall))
	return idle
}

func TestEFAGivesBackSendsToALostPeer(t *testing.T) {
	playStrict(t, "ofi:efa", target, func(s *side) {
		idle := loseStalledPeer(s)
		s.Eventually("the buffers are back", func() bool { return s.E.Stats().Buffered == idle })
		visitor(s)
	})
}

// The stand-in's rules make the checks, here and whenever a gni endpoint closes.
func TestGNIKeepsTheMemoryOfWhatCannotBeCancelled(t *testing.T) {
	playStrict(t, "gni", target, func(s *side) {
		loseStalledPeer(s)
		s.Must(s.E.Close())
	})
}

func TestSlowRegistrationHoldsUpOnlyItsOperation(t *testing.T) {
	t.Parallel()
	for name, kind := range map[string]fabric.OpKind{"the pool": fabric.OpWrite, "a message": fabric.OpSend} {
		t.Run(name, func(t *testing.T) {
			playStrict(t, "gni", func(s *side) {
				s.ShortTimeout()
				s.Listen()
				s.Share("key", make([]byte, maxTransfer), multiproc.All)
				if kind == fabric.OpSend {
					s.Expect(fabric.Match{}, multiproc.Pattern(1, maxTransfer))
				}
			}, func(s *side) {
				timeout, hold := s.ShortTimeout(), filepath.Join(s.TempDir(), "hold")
				s.Must(os.Setenv("STRICT_HOLD", hold))
				p, key := s.Dial(), s.Key("key")
				other := s.Dial()
				s.FetchAdd(other, key, 0, 0)
				s.Must(os.WriteFile(hold, nil, 0o600))
				s.Q.Post(fabric.Op{Kind: kind, Peer: p, Key: key, Buf: multiproc.Pattern(1, maxTransfer)})
				s.Eventually("the registration has begun", func() bool {
					_, err := os.Stat(hold)
					return err != nil
				})
				time.Sleep(timeout * 3 / 2) // only keepalives pass
				s.FetchAdd(other, key, 0, 0)
				s.Must(os.WriteFile(hold, nil, 0o600))
				s.Succeed(1)
			})
		})
	}
}

// A suite that passes under the stand-in means little unless it can fail there.
func TestStandInCatchesBrokenRules(t *testing.T) {
	const variable = "XFAB_TEST_BREAK"
	breaches := map[string]func(f *provider, s *slot, self fabricAddr){
		"aligned to 4 bytes":    func(f *provider, s *slot, self fabricAddr) { _ = f.post(verbRead, s, 5, self, 0, 0) },
		"one aligned word":      func(f *provider, s *slot, self fabricAddr) { _ = f.post(verbFetchAdd, s, 0, self, 4, 0) },
		"in the address vector": func(f *provider, s *slot, _ fabricAddr) { _ = f.post(verbWrite, s, 8, 0, 0, 0) },
		"holds 500": func(f *provider, s *slot, _ fabricAddr) {
			for range 501 {
				_ = f.post(verbRecv, s, 8, 0, 0, 0)
			}
		},
		"share a cookie": func(f *provider, s *slot, _ fabricAddr) {
			f.name[24]++ // COOKIE_AT
			other, _ := f.insert(f.name)
			_ = f.post(verbWrite, s, 8, other, 0, 0)
		},
	}
	if breach := breaches[os.Getenv(variable)]; breach != nil {
		labtest.Must(t, loadLibrary())
		p, err := newProfile(&transport.Config{Name: "gni"})
		labtest.Must(t, err)
		f, err := openProvider(p, netip.Addr{})
		labtest.Must(t, err)
		self, err := f.insert(f.name)
		labtest.Must(t, err)
		var pools slots
		pools.open(f, nil)
		s, err := pools.take(8)
		labtest.Must(t, err)
		breach(f, s, self)
		return
	}
	t.Parallel()
	library := buildStrict(t)
	for rule := range breaches {
		cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), variable+"="+rule, libraryVariable+"="+library, "FI_TCP_IFACE=lo")
		out, _ := cmd.CombinedOutput()
		wantWords(t, string(out), "broken rule", rule)
	}
}
