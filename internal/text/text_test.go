package text

import "testing"

func TestEscape(t *testing.T) {
	for in, want := range map[string]string{
		"":                   "",
		`größe "日本" a\b 'c'`: `größe "日本" a\b 'c'`,
		"a\r\nb\tc\x00":      `a\r\nb\tc\x00`,
		"\x1b[2J\x7f":        `\x1b[2J\x7f`,
		"\u009b2J \x9b2J":    `\u009b2J \x9b2J`,
		"a\u2028b\u202ec":    `a\u2028b\u202ec`,
		"cut \xe6\x97":       `cut \xe6\x97`,
	} {
		if got := Escape(in); got != want || Escape(got) != want {
			t.Errorf("Escape(%q) is %q, and twice %q; want %q", in, got, Escape(got), want)
		}
	}
}
