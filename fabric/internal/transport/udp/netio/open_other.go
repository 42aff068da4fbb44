//go:build !linux

package netio

import (
	"runtime"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// Open fails: the links need Linux.
func Open(Config) (Port, error) {
	return nil, transport.Faultf(transport.ErrUnsupported, "xfab's network links need Linux, and this is %s", runtime.GOOS).
		Try("run the program on Linux, or in a Linux VM")
}
