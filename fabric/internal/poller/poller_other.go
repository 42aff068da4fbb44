//go:build !linux

package poller

import (
	"errors"

	"github.com/xfab-io/xfab/internal/mono"
)

// Set exists only on Linux.
type Set struct{}

// New returns a Set that does nothing, and leaves it to the transports to refuse this system.
func New() (*Set, error) { return new(Set), nil }

// Add fails on this system.
func (*Set) Add(int) error { return errors.ErrUnsupported }

// Remove does nothing on this system.
func (*Set) Remove(int) {}

// Sleep does nothing on this system.
func (*Set) Sleep(mono.Time) {}

// Block does nothing on this system.
func (*Set) Block(mono.Time) {}

// Wake does nothing on this system.
func (*Set) Wake() {}

// Close does nothing on this system.
func (*Set) Close() error { return nil }

// Yield does nothing.
func Yield() {}
