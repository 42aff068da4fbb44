// Package api holds listing.txt, the record of what this module exports, and the
// test that keeps the code true to it. It has nothing to import.
package api
