// Package multiproc runs a test of the public API as several processes.
//
// A test gives Run one function for each side. The test's own process only
// directs: it builds the network, starts the test binary once for each side,
// passes notes between the sides, and kills, pauses or cuts off a side when
// another asks. Each side runs the same test, and in it only its own function.
// So sides share no variable, only what they Say.
//
// Notes travel over standard input and output, never over the fabric under
// test, so a side may run wherever a launcher such as ssh can start it.
package multiproc
