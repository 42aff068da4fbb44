// Package conformance holds the tests that every back end must pass. It exports nothing.
//
// There is one test for each clause of each promise in docs/guide.md, named for
// the promise's number, and one for each of five situations in which other
// fabrics fail their users. Every side of every test is a process of its own,
// and uses the public API alone.
//
// docs/testing.md says how to run them on another back end, or between two machines.
//
// # Setups
//
//	setup            back end                          where                            needs
//	udp              udp                               loopback                         nothing
//	shm, shm-secret  shm, without and with a Secret    likewise                         nothing
//	tcp              tcp                               likewise                         nothing
//	xdp              xdp                               a namespace for each side, on a  root, nft
//	                                                   bridge
//	auto             auto, with an agent on each host  likewise                         likewise
//	ring             the same, with the agents in tc   likewise                         likewise
//	                 mode
//	secret           auto, with a Secret               likewise                         likewise
//
// On tcp, auto and secret a dialer first moves its bulk to TCP. On ring that happens in mid-test.
//
// # On hardware
//
// The tests kill and stop only processes that they started. On hardware they allow for three
// things:
//
//   - A cancelled operation may complete only once the device lets go of its buffer.
//   - The device may serve RMA while the process that owns the memory is stopped.
//   - Open refuses a Secret, since it cannot encrypt.
//
// The command of -far must pass on standard input, standard output and the exit status, and be
// able to run kill beside a running side. Without -cut and -mend, the one test of a cut link is
// skipped.
//
// # Writing a test
//
// A test gives one function for each side. The sides share no variables; they pass notes, which
// never travel over the fabric under test. fabric/test/multiproc has the helpers.
//
//	func TestWriteLands(t *testing.T) {
//		play(t, func(s *side) {
//			mem := make([]byte, 5)
//			s.Listen()
//			s.Share("key", mem, rma.Write)
//			s.Await("written")
//			s.Same("the region", mem, []byte("hello"))
//		}, func(s *side) {
//			s.Must(s.Dial().Write(s.Ctx, s.Key("key"), 0, []byte("hello")))
//			s.Say("written")
//		})
//	}
//
// A test that hangs ends after 90 s (6 minutes if it is Long), with each side's counters and
// goroutines.
package conformance
