// Package ibv is the part of libibverbs and librdmacm that the verbs back end
// uses, loaded at run time. It holds all of that back end's cgo and unsafe, and
// decides nothing. Errors are syscall.Errno values unless a comment says otherwise.
package ibv
