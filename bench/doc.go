package bench

// # A test
//
// Each test follows a warm-up of an eighth of its length, and at most 200 ms of a timed test. It
// does at least one operation, however slow the machine. Atomics always have 8 bytes, so bw
// leaves them out when rate runs too. The server's regions come from Endpoint.Alloc.
//
// # Verifying
//
// With --verify each operation carries its own stretch of a seeded stream of bytes, so wrong,
// stale, misplaced and reordered data all show. The server checks each streamed message and each
// write, and the client each echo and each read. Fetch-adds must find every value exactly once,
// compare-swaps the value before, and the server's words must add up to their number. A mismatch
// ends the run with status 1. Operations then go in batches of one window with the checks
// between them, so the rates are lower. Each operation of a batch has its own buffer: those of
// reads may take 4 GiB of the client in all, and the others count against the server's --memory.
//
// # The TCP baseline
//
// The baseline is Go's net package with TCP_NODELAY. It asks for cubic, and the output names the
// congestion control that it got. Each operation becomes a request and a reply, each after its length:
//
//	operation             request   reply
//	send, in lat          the data  the data
//	send, in rate and bw  the data  none
//	write                 the data  empty
//	read                  8 bytes   the data
//	atomic, cas           8 bytes   8 bytes
//
// It has the same window as xfab, and moves as much of it in one system call as fits in 256 KiB.
// Each payload goes from the sender's buffer to the receiver's: through a batch up to 16 KiB, and
// directly beyond. Nothing is matched, completed or checksummed, and --pieces does not apply.
// TCP is not encrypted, but its
// connections need a token that is handed out over the fabric.
