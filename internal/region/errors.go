package region

import "errors"

// The kinds of refused access. Package rma exports and documents them.
var (
	ErrBadKey = errors.New("bad or stale key")
	ErrDenied = errors.New("access denied")
	ErrRange  = errors.New("out of range")
)
