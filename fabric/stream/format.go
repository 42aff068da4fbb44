package stream

// The format is kept for good. The dialer's hello and the listener's reply are
// both the greeting. Every message then holds a piece of the stream, and its tag
// is the offset of that piece. A piece may repeat bytes that the reader has,
// because a send that timed out in doubt is made again.
const (
	greeting = "xfab stream 1"
	// lastPiece is set in the tag of the piece that ends the stream.
	lastPiece = 1 << 63
	// maxPiece is the longest message that a fabric sends ahead of its receive, so
	// that a writer can run ahead of its reader as it can with TCP.
	maxPiece = 16 << 10
)
