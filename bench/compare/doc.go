// Command compare measures xfab against the bare link and against its peers, between
// network namespaces, and says which of its targets it meets. Run it by "make compare";
// docs/performance.md gives the method.
//
// To add an implementation, add a row in rows.go and a target that names it in
// targets.go. A row runs a worker of this program (worker.go), or another
// program (peers.go).
package main
