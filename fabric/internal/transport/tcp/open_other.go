//go:build !linux

package tcp

import (
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp"
)

// Open leaves it to package udp to refuse this system.
func Open(cfg transport.Config) (transport.Transport, error) { return udp.Open(cfg) }
