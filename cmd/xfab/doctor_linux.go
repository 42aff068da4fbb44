package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"
	"github.com/xfab-io/xfab/internal/secretfile"
)

func init() { commands = append(commands, newDoctorCommand) }

func newDoctorCommand() *cobra.Command {
	var secretFile string
	cmd := &cobra.Command{
		Use:   "doctor [HOST[:PORT]]",
		Short: "Say what works, and how to mend what does not",
		Long: `Checks this host: the kernel, your privileges and limits, each interface and each
back end. With a host, where 'xfab bench' or another endpoint listens, it checks
each step of reaching it instead. It changes nothing, but borrows a free queue for
a moment.

"warn" marks what makes xfab slower, and "FAIL" what stops it. Only
FAIL gives exit status 1.`,
		Example: `  xfab doctor
  xfab doctor node2
  xfab doctor 10.0.0.2:9000 --secret-file /etc/app/secret`,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			var secret []byte
			switch given := cmd.Flags().Changed("secret-file"); {
			case len(args) > 1:
				return usagef("give one host at a time")
			case given && len(args) == 0:
				return usagef("--secret-file is for reaching a host; name one")
			case given:
				if secret, err = secretfile.Read(secretFile, cmd.InOrStdin()); err != nil {
					return err
				}
			}
			f := &findings{out: cmd.OutOrStdout()}
			if len(args) == 0 {
				examineHost(cmd.Context(), f)
			} else {
				err = examinePath(cmd.Context(), f, args[0], secret)
			}
			switch {
			case cmd.Context().Err() != nil:
				return cmd.Context().Err()
			case err == nil && f.failed:
				return errReported
			}
			return err
		},
	}
	cmd.Flags().StringVar(&secretFile, "secret-file", "", "read the host's secret from `FILE`, or - for standard input")
	return cmd
}

// findings prints one line a check, and under it the remedy.
type findings struct {
	out    io.Writer
	failed bool
}

const (
	red    style = "31"
	green  style = "32"
	yellow style = "33"
	faint  style = "2"
)

func (f *findings) ok(topic, format string, args ...any) {
	f.print(green, "ok", topic, fmt.Sprintf(format, args...), "")
}

// note is for what is absent, and which most people do not need.
func (f *findings) note(topic, text, remedy string) { f.print(faint, "-", topic, text, remedy) }

func (f *findings) warn(topic, text, remedy string) { f.print(yellow, "warn", topic, text, remedy) }

func (f *findings) fail(topic, text, remedy string) {
	f.failed = true
	f.print(red, "FAIL", topic, text, remedy)
}

func (f *findings) print(s style, verdict, topic, text, remedy string) {
	fmt.Fprintf(f.out, "%s  %-15s %s\n", s.paint(f.out, fmt.Sprintf("%-4s", verdict)), oneLine(topic), oneLine(text))
	if remedy != "" {
		fmt.Fprintf(f.out, "%21s fix: %s\n", "", oneLine(remedy))
	}
}
