package stream

// The package's documentation gives the format.
const (
	greeting = "xfab stream 2"
	// A tag is a piece's offset and these flags. lastPiece ends the stream. A provisional
	// piece may be withdrawn, or follow one that was, and the piece after it may be long.
	lastPiece   = 1 << 63
	provisional = 1 << 62
	// maxPiece is the longest message that a fabric sends ahead of its receive, so
	// that a writer can run ahead of its reader as it can with TCP.
	maxPiece     = 16 << 10
	maxLongPiece = 1 << 20
)
