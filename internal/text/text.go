// Package text makes text from a user, a peer or a driver safe to print.
package text

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// Escape returns s with Go's escapes in place of whatever could break a line or
// steer a terminal: control and format characters, and bytes that are not UTF-8.
// Quotes and backslashes stay, so escaping again changes nothing.
func Escape(s string) string {
	var b strings.Builder
	for s != "" {
		r, n := utf8.DecodeRuneInString(s)
		if r != utf8.RuneError && strconv.IsPrint(r) {
			b.WriteString(s[:n])
		} else {
			quoted := strconv.QuoteToASCII(s[:n])
			b.WriteString(quoted[1 : len(quoted)-1])
		}
		s = s[n:]
	}
	return b.String()
}
