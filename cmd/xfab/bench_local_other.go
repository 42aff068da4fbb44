//go:build !linux

package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/xfab-io/xfab/fabric"
)

func benchLocal(*cobra.Command, *benchOptions) error {
	return fmt.Errorf("%w: xfab runs only on Linux", fabric.ErrUnsupported)
}
