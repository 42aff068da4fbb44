//go:build ofi && linux && cgo

package ofi

/*
#cgo LDFLAGS: -ldl
#include "shim.h"
*/
import "C"

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// libraryVariable names the library to load instead of the system's.
const libraryVariable = "XFAB_LIBFABRIC"

// loadLibrary loads libfabric, once and for good.
var loadLibrary = sync.OnceValue(func() error {
	path := C.CString(cmp.Or(strings.TrimSpace(os.Getenv(libraryVariable)), "libfabric.so.1"))
	defer C.free(unsafe.Pointer(path))
	if why := C.xf_load(path); why != nil {
		return transport.Faultf(transport.ErrUnsupported, "cannot load libfabric: %s", C.GoString(why)).
			Try("install libfabric 1.11 or later (Debian: libfabric1), or set %s to the path of libfabric.so.1", libraryVariable)
	}
	return nil
})

// cachesRegistrations reports whether the user, or another user of libfabric, may have left its cache on.
func cachesRegistrations() bool { return bool(C.xf_caches()) }

// describeLibrary says which libfabric was loaded.
func describeLibrary() string {
	v := uint32(C.xf_version())
	return fmt.Sprintf("libfabric %d.%d (%s)", v>>16, v&0xffff, C.GoString(C.xf_path()))
}

// offers lists the providers that work on this host and their devices: all of
// them, or those that answer to one name.
func offers(name string) (providers, devices []string) {
	var filter *C.char
	if name != "" {
		filter = C.CString(name)
		defer C.free(unsafe.Pointer(filter))
	}
	list := C.xf_list(filter)
	defer C.xf_free_list(list)
	for info := list; info != nil; info = info.next {
		providers = append(providers, C.GoString(info.fabric_attr.prov_name))
		devices = append(devices, C.GoString(info.domain_attr.name))
	}
	slices.Sort(providers)
	slices.Sort(devices)
	return slices.Compact(providers), slices.Compact(devices)
}

// notOffered explains why libfabric found nothing for a profile.
func notOffered(p *profile) error {
	found, devices := offers(p.provider)
	switch {
	case len(found) == 0:
		all, _ := offers("")
		fault := transport.Faultf(transport.ErrUnsupported, "%s has no provider %q that works on this host; it has %s",
			describeLibrary(), p.provider, cmp.Or(strings.Join(all, ", "), "none"))
		if p.gni {
			return fault.Try("gni last shipped in libfabric 1.20 and needs an Aries node: build that with --enable-gni and set %s to its libfabric.so.1", libraryVariable)
		}
		return fault.Try("name one of those, or set %s to a libfabric.so.1 that has it", libraryVariable)
	case p.domain != "" && !slices.Contains(devices, p.domain):
		return transport.Faultf(transport.ErrInvalid, "the provider %q has no device %q", p.provider, p.domain).
			Try("it has %s", strings.Join(devices, ", "))
	}
	needs := "reliable unconnected endpoints with messages, delivery-complete RMA and atomics"
	if p.basic {
		needs += " in basic registration mode"
	}
	return transport.Faultf(transport.ErrUnsupported, "the provider %q of %s does not offer %s", p.provider, describeLibrary(), needs).
		Try("FI_LOG_LEVEL=info shows what it lacks")
}

// errno is a positive error number of libfabric's.
type errno int

const (
	errAgain       errno = C.FI_EAGAIN
	errNoData      errno = C.FI_ENODATA
	errKeyTaken    errno = C.FI_ENOKEY
	errInvalid     errno = C.FI_EINVAL
	errNoSystem    errno = C.FI_ENOSYS
	errInterrupted errno = C.FI_EINTR
)

func (e errno) Error() string { return C.GoString(C.xf_strerror(C.int(e))) }

// check turns a call's result into an error.
func check(result C.int) error {
	if result >= 0 {
		return nil
	}
	return errno(-result)
}
