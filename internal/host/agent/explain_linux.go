package agent

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// shortage returns err with its remedy if the process or the host has run out of something, and else nil.
func shortage(err error) error {
	switch {
	case errors.Is(err, unix.EMFILE):
		return fmt.Errorf("%w: raise the process's limit (ulimit -n)", err)
	case errors.Is(err, unix.ENFILE):
		return fmt.Errorf("%w: raise the host's limit (sysctl fs.file-max)", err)
	case errors.Is(err, unix.ENOMEM):
		return fmt.Errorf("%w: free memory, or raise the limit of the process's cgroup", err)
	}
	return nil
}

// explain adds the remedy to a shortage, and leaves any other error as it is.
func explain(err error) error {
	if short := shortage(err); short != nil {
		return short
	}
	return err
}
