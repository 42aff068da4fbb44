package transport

// Bulk is a Transport that also carries long data for the peers of any transport,
// in chunks, beside their connection. It keeps no order and repairs nothing: it says
// what has arrived whole, and when some may have been lost.
type Bulk interface {
	// Attach returns the way for chunks to and from conn's peer, or nil if conn does better itself.
	Attach(conn Conn, dialed bool, ev BulkEvents) BulkConn
	// Copies is how many calls of NextCopy would now find work, at most.
	Copies() int
	// NextCopy returns work of up to so many bytes, or nil. It may raise events.
	NextCopy(most int) Copy
}

// Copy moves a bounded amount of one peer's data. Several may run at once.
type Copy interface {
	// Run needs no lock, and waits for nothing but memory.
	Run()
	// Finish follows Run, under the lock. It may raise events.
	Finish()
}

// BulkConn carries one peer's chunks. After Close its methods do nothing.
type BulkConn interface {
	// Demand says that n bytes of long data are passing, by whatever way. Enough of them make it Ready.
	Demand(n int)
	// Ready tells whether chunks can be sent.
	Ready() bool
	// Retry says that Fill, or a Place that had to wait, may now succeed.
	Retry()
	// Told takes what the peer's BulkConn gave to Tell, and reports whether that is well formed.
	// Nothing at all means that the peer has no Bulk.
	Told(b []byte) bool
	// Revoke ends all use of the memory of the chunks that have this owner. It waits if such a
	// one is being copied. Their receiver gets them whole, or gets Placed with false.
	Revoke(owner any)
	// Close is Revoke for every chunk, and raises no more events.
	Close()
	// Describe adds to the Info of the peer's Conn.
	Describe(*ConnInfo)
}

// MaxChunk is the most data in a chunk, and MaxChunkFrames the most bytes of frames.
const MaxChunk, MaxChunkFrames = 256 << 10, 87

// Chunk is Length bytes at Offset of the transfer that Label names.
type Chunk struct {
	Label          uint64
	Offset, Length int
	// Data is their memory at this end, and Owners are those who may Revoke it.
	Data   [][]byte
	Owners []any
	// Frames repeats the bytes of the peer's Conn that end at the offset FramesEnd.
	Frames    []byte
	FramesEnd uint64
}

// BulkEvents receives what happens on one BulkConn.
type BulkEvents interface {
	// Fill gives the empty c the next chunk to send, if there is one.
	Fill(c *Chunk) bool
	// Place gives an arriving chunk its Data and Owners, or leaves them empty to have it
	// discarded. It returns false if the chunk must wait for Retry.
	Place(c *Chunk) bool
	// Placed reports on a chunk that was given Data. Unless it is intact, that holds anything.
	Placed(c *Chunk, intact bool)
	// Lost says that any chunk of the transfers that have begun so far may never come.
	Lost()
	// Tell sends b to the peer's BulkConn, in order with the connection's frames.
	Tell(b []byte)
	// TryTell is Tell unless b would have to wait for room.
	TryTell(b []byte) bool
}
