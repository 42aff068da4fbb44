package fabric

import (
	"errors"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// RejectReason returns the text of the error with which a listener's Admit
// refused a Connect, and whether err is such a refusal. Unprintable bytes are escaped.
func RejectReason(err error) (reason string, ok bool) {
	rejection, ok := errors.AsType[transport.RejectionError](err)
	return rejection.Reason, ok
}
