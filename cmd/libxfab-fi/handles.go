//go:build provider

package main

import (
	"sync"
	"sync/atomic"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/provider"
)

// handles numbers the objects that C refers to. It is cgo.Handle without the map
// look-up, which was a tenth of an empty fi_cq_read.
var handles handleTable

type handleTable struct {
	objects atomic.Pointer[[]provider.Object] // by handle, from 1
	mu      sync.Mutex
	free    []uintptr
}

func (t *handleTable) get(handle uintptr) provider.Object { return (*t.objects.Load())[handle-1] }

func (t *handleTable) add(o provider.Object) (handle uintptr) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var objects []provider.Object
	if p := t.objects.Load(); p != nil {
		objects = *p
	}
	if last := len(t.free) - 1; last >= 0 {
		handle, t.free = t.free[last], t.free[:last]
		objects[handle-1] = o
		return handle
	}
	objects = append(objects, o)
	t.objects.Store(&objects)
	return uintptr(len(objects))
}

func (t *handleTable) Remove(handle uintptr) {
	t.mu.Lock()
	defer t.mu.Unlock()
	(*t.objects.Load())[handle-1] = nil
	t.free = append(t.free, handle)
}
