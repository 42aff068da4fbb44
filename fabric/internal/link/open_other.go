//go:build !linux

package link

import (
	"runtime"

	"github.com/xfab-io/xfab/fabric/internal/backend"
)

// Open fails: the links need Linux.
func Open(Config) (Port, error) {
	return nil, backend.Faultf(backend.ErrUnsupported, "xfab's network links need Linux, and this is %s", runtime.GOOS).
		Try("run the program on Linux, or in a Linux VM")
}
