// Package native is the back end that speaks xfab's own protocol.
package native

import "github.com/xfab-io/xfab/fabric/internal/backend"

// Open opens the back end "auto", "xdp" or "udp".
func Open(backend.Config) (backend.Backend, error) {
	return nil, backend.Faultf(backend.ErrUnsupported, "the native protocol is not built yet")
}
