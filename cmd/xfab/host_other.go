//go:build !linux

package main

import (
	"fmt"
	"runtime"

	"github.com/spf13/cobra"
)

func init() {
	for _, name := range []string{"up", "down", "status", "metrics", "doctor"} {
		commands = append(commands, func() *cobra.Command {
			return &cobra.Command{
				Use:   name,
				Short: "Needs Linux",

				DisableFlagParsing: true,
				RunE: func(*cobra.Command, []string) error {
					return fmt.Errorf("%s needs Linux, and this is %s: run it in a Linux VM", name, runtime.GOOS)
				},
			}
		})
	}
}
