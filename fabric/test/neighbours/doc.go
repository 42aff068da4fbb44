// Package neighbours tests peers on one host: when they share memory, and what one
// that fails can cost the others. The conformance suite holds the promises.
package neighbours
