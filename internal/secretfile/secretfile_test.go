package secretfile

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestOneSecretHoweverItWasSaved(t *testing.T) {
	for saved, want := range map[string]string{
		"open sesame":                       "open sesame",
		"open sesame\n":                     "open sesame",
		"open sesame \r\n\r\n":              "open sesame",
		"\ufeffopen sesame\r\n":             "open sesame",
		"\xff\xfek\x00\xe9\x00\r\x00\n\x00": "ké",
		"\xfe\xff\x00k\x00\xe9":             "ké",
		"two\r\nlines\r\n":                  "two\nlines",
		"ke\u0301":                          "ké",
		"two\rlines":                        "two\nlines",
		" \x80\r\x00binary \n":              " \x80\r\x00binary ",
	} {
		if got, err := Read("-", strings.NewReader(saved)); err != nil || string(got) != want {
			t.Errorf("%q is read as %q, %v; want %q", saved, got, err, want)
		}
	}
}

func TestUnusableFilesAreNamed(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{"blank": "\ufeff \r\n", "long": strings.Repeat("x", maxSecretFile+1)} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for name, want := range map[string]string{"blank": "is empty", "long": "longer than 64 KiB", "absent": "does not exist", "": "read the secret"} {
		path := filepath.Join(dir, name)
		if _, err := Read(path, nil); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("%s: got %v; want its name and %q", path, err, want)
		}
	}
}
