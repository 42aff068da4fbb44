package rdma

// What every device has in common follows. The frames are laid out in frame.go.
//
//	subject        behaviour
//	keys           Where a device serves RMA, the first access to a region costs one more round trip, in
//	               which an admitted peer exchanges the key's token for the device's key. The initiator
//	               then checks rights, range and alignment itself, so that a mistake fails one operation
//	               and not the connection.
//	Region.Close   It recalls the device's key from each peer that holds it, and waits. A peer that does
//	               not hand it back within PeerTimeout is cut off.
//	memory         A device pins a region's pages, and goes on serving those after an mprotect, munmap
//	               or truncation. Where the process serves RMA, an access to such a page fails alone.
//	registering    Memory is registered with the device on another goroutine, so a slow registration
//	               stops neither keepalives nor operations that need none.
//	long messages  The receiver's device reads one of over 16 KiB from the sender's buffer. If either
//	               side cannot register its buffer, the two processes copy the message instead, and the
//	               receiver's Path.Why says so.
//	cancelling     Long operations are posted in pieces. Cancelling stops those not yet posted, and
//	               returns when the others have ended or the peer is lost.
//	lost peers     Each side sends a keepalive 16 times in the shorter of the two PeerTimeouts. It gives
//	               the peer up when one has gone unanswered for its own PeerTimeout and a sixteenth.
//	outages        A link may repeat its packets only long after an outage has ended. So on verbs, tcp
//	               and sockets a dialer that is about to give its peer up asks it by another way. If the
//	               peer answers, both wait another PeerTimeout and a second. On other providers the
//	               fabric's own retry limit applies too.
//	Secret         Open refuses one unless the option auth-only=true is set. Each side then proves the
//	               secret with HMAC-SHA-256 over two fresh nonces. Nothing after that is encrypted or
//	               signed. Someone on the path can relay the handshake, or try guesses against a
//	               recording of it, so use a long random secret.
