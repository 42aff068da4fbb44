//go:build !linux

package status

// Publish does nothing on this system, which has no "xfab status".
func Publish(func() []Endpoint) (withdraw func(), err error) { return func() {}, nil }
