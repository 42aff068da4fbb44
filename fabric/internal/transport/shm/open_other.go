//go:build !linux

package shm

import "github.com/xfab-io/xfab/fabric/internal/transport"

// Over leaves it to the network to refuse this system.
func Over(network transport.Opener) transport.Opener { return network }
