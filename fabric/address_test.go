package fabric

import (
	"errors"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/internal/text"
)

func TestAddressesAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]address{
		"node1":                    {"node1", DefaultPort, ""},
		"node1.example.:80":        {"node1.example.", 80, ""},
		"\ufeff 10.0.0.2:7641\r\n": {"10.0.0.2", 7641, ""},
		"10.0.0.2/db":              {"10.0.0.2", DefaultPort, "db"},
		"10.0.0.2:1/":              {"10.0.0.2", 1, ""},
		"::1":                      {"::1", DefaultPort, ""},
		"[::1]":                    {"::1", DefaultPort, ""},
		"[fe80::1%eth0]:9/a.b":     {"fe80::1%eth0", 9, "a.b"},
		":0":                       {"", 0, ""},
	} {
		if got, err := parseAddress(text); err != nil || got != want {
			t.Errorf("%q is %+v, %v; want %+v", text, got, err, want)
		}
	}
	for _, text := range []string{
		"host:", "host:65536", "host:-1", "host:http", "a:b:c", "[::1", "[nonsense::]", "udp://host:1",
		"host 80", "ho\x1bst", "7640", "10.0.0", "10.0.0.256", "010.0.0.1",
	} {
		if got, err := parseAddress(text); !errors.Is(err, ErrInvalid) {
			t.Errorf("%q is %+v, %v", text, got, err)
		}
	}
}

func FuzzAddress(f *testing.F) {
	f.Add("[::1]:7640/name")
	f.Add("host\n:1")
	f.Fuzz(func(t *testing.T, typed string) {
		if _, err := parseAddress(typed); err != nil && strings.ContainsAny(err.Error()+text.Escape(typed), "\n\r\x1b") {
			t.Fatalf("the error for %q is not one plain line: %q", typed, err)
		}
	})
}
