package rma

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/internal/region"
)

// goldenText is what released versions write. It never changes.
const goldenText = "xfab-" + "01" + "05" + "04030201" + "0010000000000000" + "deadbeef0000000000000000000000ff"

var goldenKey = Key(region.NewKey(
	region.Ref{ID: 0x01020304, Token: [16]byte{0xde, 0xad, 0xbe, 0xef, 15: 0xff}}, 4096, region.Read|region.Atomic))

func TestGoldenKey(t *testing.T) {
	text, _ := goldenKey.MarshalText()
	binary, _ := goldenKey.MarshalBinary()
	if string(text) != goldenText || "xfab-"+hex.EncodeToString(binary) != goldenText || len(binary) != KeySize {
		t.Fatalf("the key is written as %s and %x", text, binary)
	}
	var k Key
	if err := k.UnmarshalBinary(binary); err != nil || k != goldenKey || k.Len() != 4096 || k.Access() != Read|Atomic {
		t.Fatalf("it reads back as %v, %v", k, err)
	}
}

func TestKeyIsReadAsPastedOrSaved(t *testing.T) {
	for _, text := range []string{
		goldenText, goldenText + "\r\n", "\ufeff" + goldenText + "\n", strings.ToUpper(goldenText),
		` "` + goldenText + `" `, goldenText[:30] + "\n  " + goldenText[30:],
	} {
		var k Key
		if err := k.UnmarshalText([]byte(text)); err != nil || k != goldenKey {
			t.Errorf("%q reads as %v, %v", text, k, err)
		}
	}
}

func TestBadKeyIsRefused(t *testing.T) {
	for text, says := range map[string]string{
		"":                             "copy all of it",
		goldenText[5:]:                 "copy all of it",
		goldenText[:len(goldenText)-2]: "29 bytes",
		goldenText + "00":              "31 bytes",
		"xfab-02" + goldenText[7:]:     "version 2",
		"xfab-0108" + goldenText[9:]:   "impossible",
		goldenKey.String():             "MarshalText",
	} {
		k := goldenKey
		if err := k.UnmarshalText([]byte(text)); !errors.Is(err, ErrBadKey) || !strings.Contains(err.Error(), says) || k != goldenKey {
			t.Errorf("%q gives %v, which should say %q", text, err, says)
		}
	}
}

func TestPrintingHidesTheToken(t *testing.T) {
	var out bytes.Buffer
	fmt.Fprintf(&out, "%v %+[1]v %#[1]v %[1]x %[1]d %[1]s", goldenKey)
	slog.New(slog.NewJSONHandler(&out, nil)).Info("", "key", goldenKey)
	if s := out.String(); strings.Count(s, "rma.Key(#16909060, 4096 bytes, read|atomic)") != 7 || strings.Contains(s, "deadbeef") {
		t.Fatal(s)
	}
}

func TestNilAndZeroRegionsAreClosedOnes(t *testing.T) {
	for _, r := range []*Region{nil, {}} {
		if r.Bytes() != nil || r.Key() != (Key{}) || r.Close() != nil || r.String() != "rma.Region(zero)" {
			t.Errorf("%v is not empty", r)
		}
	}
}

func FuzzKey(f *testing.F) {
	binary, _ := goldenKey.MarshalBinary()
	f.Add(binary)
	f.Add([]byte(goldenText))
	f.Fuzz(func(t *testing.T, b []byte) {
		var k, again Key
		if k.UnmarshalBinary(b) != nil && k.UnmarshalText(b) != nil {
			return
		}
		text, _ := k.MarshalText()
		if err := again.UnmarshalText(text); err != nil || again != k || k.Len() < 0 {
			t.Fatalf("%q reads as %v, and then as %v, %v", b, k, again, err)
		}
	})
}
