package region

import "runtime/debug"

// The program may unmap, protect or truncate memory at any time, so whatever
// touches it for a peer does so through this file.

// fault is the panic that the runtime makes of SIGSEGV and SIGBUS. That of a nil
// pointer has no Addr.
type fault interface{ Addr() uintptr }

// Guard calls touch, and returns Faulted if a memory fault cut it short. touch
// must bear that, and must not fault in C.
func Guard(touch func()) (v Verdict) {
	v = Faulted
	was := debug.SetPanicOnFault(true)
	defer func() {
		if debug.SetPanicOnFault(was); v != OK {
			if r := recover(); r != nil {
				if _, ok := r.(fault); !ok {
					panic(r)
				}
			}
		}
	}()
	touch()
	return OK
}

// Copy is the built-in copy under Guard. After a fault, any part may have been copied.
func Copy(dst, src []byte) Verdict { return Guard(func() { copy(dst, src) }) }

// TryFetchAdd is FetchAdd under Guard.
func TryFetchAdd(word []byte, delta uint64) (old uint64, v Verdict) {
	v = Guard(func() { old = FetchAdd(word, delta) })
	return old, v
}

// TryCompareSwap is CompareSwap under Guard.
func TryCompareSwap(word []byte, expect, swap uint64) (old uint64, v Verdict) {
	v = Guard(func() { old = CompareSwap(word, expect, swap) })
	return old, v
}

// Serves tells whether the first and the last page of b allow the rights. It
// changes no byte. Trying the pages between would make them all resident.
func Serves(b []byte, rights Access) bool {
	return len(b) == 0 || OK == Guard(func() {
		for _, p := range [...]*byte{&b[0], &b[len(b)-1]} {
			if load(p); rights&(Write|Atomic) != 0 {
				storeSame(wordAround(p))
			}
		}
	})
}

// Readable tells whether all of b can be read, and so which side of a Copy faulted.
func Readable(b []byte) bool {
	const smallestPage = 4096
	return Serves(b, Read) && OK == Guard(func() {
		for i := 0; i < len(b); i += smallestPage {
			load(&b[i])
		}
	})
}

// load reads a byte whose value nobody uses, so a concurrent write is no race.
//
//go:noinline
//go:norace
func load(p *byte) byte { return *p }
