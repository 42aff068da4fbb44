package stream

// Buffered is the bytes in all windows.
func Buffered() int64 { return buffered.Load() }

// StopReaping leaves it to Write to learn what became of its pieces.
func (c *Conn) StopReaping() {
	c.out.long = &sendWindow{window: window{queue: c.ep.NewQueue()}, reaping: true}
}

// ForgetStall lets the next Write lend again.
func (c *Conn) ForgetStall() { c.out.long.copyUntil = 0 }

// AwaitEnd waits until the endpoint knows that the peer has gone.
func (c *Conn) AwaitEnd() { <-c.peer.Done() }

// FailPiece gives the reader a long piece whose receive ended with err.
func (c *Conn) FailPiece(err error) {
	c.in.long = &receiveWindow{window: window{queue: c.ep.NewQueue()}}
	c.in.long.push(slot{done: true, err: err})
}
