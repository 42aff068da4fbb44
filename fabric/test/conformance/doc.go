// Package conformance holds the tests that every back end must pass. It exports nothing.
//
// There is one test for each clause of each promise in docs/guide.md, named for
// the promise's number, and one for each of five situations in which other
// fabrics fail their users. Every side of every test is a process of its own,
// and uses the public API alone.
//
// docs/testing.md says how to run them on another back end, or between two machines.
package conformance
