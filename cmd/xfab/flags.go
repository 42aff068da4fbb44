package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/xfab-io/xfab/bench"
)

// explainFlagError puts the flag parser's complaints in the command's words.
func explainFlagError(cmd *cobra.Command, err error) error {
	if bad, ok := errors.AsType[*pflag.InvalidValueError](err); ok {
		if errors.Is(err, strconv.ErrSyntax) { // only switches use the parser's own conversion
			return fmt.Errorf("--%s: give it no value", bad.GetFlag().Name)
		}
		return fmt.Errorf("--%s: %w", bad.GetFlag().Name, bad.Unwrap())
	}
	if bare, ok := errors.AsType[*pflag.ValueRequiredError](err); ok {
		value, _ := pflag.UnquoteUsage(bare.GetFlag())
		return fmt.Errorf("--%s lacks its %s", bare.GetFlag().Name, value)
	}
	if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok && unknown.GetSpecifiedShortnames() != "" {
		word := unknown.GetSpecifiedShortnames()
		if name, _, _ := strings.Cut(word, "="); cmd.Flags().Lookup(name) != nil {
			return fmt.Errorf("--%s takes two dashes", name)
		}
		return fmt.Errorf("unknown flag: -%s", word)
	}
	return err
}

// noArgs replaces cobra's check, which calls any argument an unknown command.
func noArgs(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return fmt.Errorf("%s takes no argument, and got %q", cmd.Name(), args[0])
	}
	return nil
}

// timeFrom returns the setter of a time that is no less than least. A bare number is seconds.
func timeFrom(d *time.Duration, least time.Duration) func(string) error {
	return func(text string) (err error) {
		switch *d, err = bench.ParseDuration(text, time.Second); {
		case err != nil || *d > 0 && *d >= least:
			return err
		case least == 0:
			return errors.New("it must be more than 0")
		}
		return fmt.Errorf("%q is too short; give at least %v", text, least)
	}
}
