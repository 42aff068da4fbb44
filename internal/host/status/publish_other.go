//go:build !linux

package status

// listen does nothing on this system, which has no "xfab status".
func listen(func() []Endpoint) (withdraw func(), err error) { return func() {}, nil }
