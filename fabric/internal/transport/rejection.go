package transport

// A RejectionError is an ErrRejected that keeps the reason which the listener's Admit gave.
type RejectionError struct{ Reason string }

func (e RejectionError) Error() string { return "rejected by the listener: " + e.Reason }
func (e RejectionError) Unwrap() error { return ErrRejected }
