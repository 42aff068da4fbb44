package main

import (
	"io"
	"os"
	"strings"

	"golang.org/x/term"

	"github.com/xfab-io/xfab/internal/text"
)

// isTerminal reports whether a person is watching w, so that progress is worth drawing.
func isTerminal(w io.Writer) bool {
	f, ok := w.(*os.File)
	return ok && term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb"
}

// A style is the parameter of an ANSI graphics sequence, such as "32" for green.
type style string

const bold style = "1"

// paint returns words in the style if w is a terminal and NO_COLOR is not set.
func (s style) paint(w io.Writer, words string) string {
	if !isTerminal(w) || os.Getenv("NO_COLOR") != "" {
		return words
	}
	return "\x1b[" + string(s) + "m" + words + "\x1b[0m"
}

// oneLine makes text from anywhere safe to print: lines are joined, and
// whatever else a terminal would act on is escaped.
func oneLine(s string) string {
	return text.Escape(strings.ReplaceAll(strings.TrimSpace(s), "\n", "; "))
}
