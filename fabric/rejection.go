package fabric

import (
	"errors"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// ErrMessagesOnly is no failure. An Admit that returns it accepts the dialer, with
// the reply, for messages alone: that peer's accesses fail whatever key it holds.
var ErrMessagesOnly = engine.ErrMessagesOnly

// RejectReason returns the text of the error with which a listener's Admit
// refused a Connect, and whether err is such a refusal. Unprintable bytes are escaped.
func RejectReason(err error) (reason string, ok bool) {
	rejection, ok := errors.AsType[transport.RejectionError](err)
	return rejection.Reason, ok
}
