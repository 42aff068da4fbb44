package transport

import "sync"

// Opener opens a transport.
type Opener func(Config) (Transport, error)

var openers sync.Map // family → Opener

// Register makes a family of back ends available: the part of a name before
// any colon. A transport's package calls it from init.
func Register(family string, open Opener) { openers.Store(family, open) }

// Lookup returns the opener of a family, or nil if it is not linked in.
func Lookup(family string) Opener {
	open, _ := openers.Load(family)
	opener, _ := open.(Opener)
	return opener
}
