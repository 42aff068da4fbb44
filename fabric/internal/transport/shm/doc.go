// Package shm carries the peers on this host through shared memory. It lies over
// the network's transport, which makes every connection and keeps the others.
// docs/shared-memory.md describes the formats.
//
//	locality   whether a peer is a neighbour, and the reasons when it is not
//	move       the steps from a network connection to a pair of rings
//	ring       one direction's records
//	conn       a neighbour's stream, sleep and liveness
//	regions    memory from Alloc, which the holders of its key map
//	reads      our reads of such memory
//
// A neighbour is not trusted. It maps our pages read-only, and we map its pages only
// if they cannot shrink. It may change them at any moment, so every field is loaded
// once and then checked, here and in the engine's frame parser.
package shm
