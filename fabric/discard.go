package fabric

// Discard drops the first message that m matches: at once if it has arrived, and
// otherwise when it does. It never blocks, and to the sender the message is received.
// Call it for a reply that you have stopped waiting for, since unreceived messages
// in the end hold up their sender.
//
// Like a Recv it takes its turn among the receives, ends with its peer, and fails if
// that has ended. Of more than 16,384 that wait for their message, the oldest is forgotten.
func (e *Endpoint) Discard(m Match) error {
	from, err := e.own(m.From)
	if err == nil {
		e.driver.enter()
		err = e.service.Discard(from, m.Tag, m.Ignore, m.claim)
		e.driver.leave()
	}
	if err != nil {
		failure := opError(0, m.From, err, false)
		failure.Op = "discard"
		return failure
	}
	return nil
}
