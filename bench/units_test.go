package bench

import (
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestSizesAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string][]int{
		"64": {64}, "64B": {64}, "64 bytes": {64}, "4k": {4096}, "4K": {4096}, "4KiB": {4096}, "4kB": {4096},
		"1 MiB": {1 << 20}, "1\u00a0MiB": {1 << 20}, "1.5M": {3 << 19}, ".5k": {512}, "1g": {1 << 30}, "65_536": {65536},
		"64,128": {64, 128}, "64,512": {64, 512}, "64,4k": {64, 4096}, "1B,5k": {1, 5120}, "1,64,1MiB": {1, 64, 1 << 20},
		" 64 , 1 MiB ": {64, 1 << 20},
		"1..8":         {1, 2, 4, 8}, "1k-3k": {1024, 2048, 3072}, "64:256,1": {64, 128, 256, 1}, "8 .. 8": {8},
	} {
		if got, err := ParseSizes(text); err != nil || !slices.Equal(got, want) {
			t.Errorf("ParseSizes(%q) = %v, %v; want %v", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"": "not a size", "64,": "not a size", "big": "not a size", "-1": "not a size", "1Mbit": "not a size", "1e3": "not a size",
		"0": "at least 1 B", "2G": "at most 1 GiB", "99999999999999999999999": "too large",
		"1,5k": "write 1.5k for one size, or 1B,5k for two", "64,2,25 MiB": "ambiguous", "65,536": "write 65536 for one",
		"1.5": "whole number", "4,096": "a comma separates", "8..1": "backwards",
	} {
		if got, err := ParseSizes(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("ParseSizes(%q) = %v, %v; want an error with %q", text, got, err, want)
		}
	}
}

func TestFormattedSizesParseBack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.IntRange(1, 1024).Draw(t, "digits") << rapid.IntRange(0, 20).Draw(t, "shift")
		if got, err := ParseSize(FormatSize(size), MaxSize); got != size {
			t.Fatalf("%d is written %q and read as %d, %v", size, FormatSize(size), got, err)
		}
	})
}

func TestDurationsAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"2": 2 * time.Second, "0.5": time.Second / 2, "2s": 2 * time.Second, "2 Sec": 2 * time.Second, "500 ms": time.Second / 2,
		"50us": 50 * time.Microsecond, "50µs": 50 * time.Microsecond, "1min": time.Minute, "1m 30s": 90 * time.Second, "0": 0,
	} {
		if got, err := ParseDuration(text, time.Second); err != nil || got != want {
			t.Errorf("ParseDuration(%q) = %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range []string{"", "soon", "-1s", "2x", "1,5s", "9999999999h", "200"} {
		if got, err := ParseDuration(text, 0); err == nil {
			t.Errorf("ParseDuration(%q) = %v; want an error", text, got)
		}
	}
}

func TestCounts(t *testing.T) {
	for text, want := range map[string]int64{
		"1": 1, "1,000,000": 1e6, "1M": 1e6, "1.1k": 1100, "100_000": 1e5,
		"0": 0, "1,5": 0, "1.5": 0, "1,0000": 0, "many": 0,
	} {
		if got, err := ParseCount(text); got != want || (err != nil) != (want == 0) {
			t.Errorf("ParseCount(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
}

func TestFigure(t *testing.T) {
	for v, want := range map[float64]string{0: "0", 1.234: "1.23", 9.999: "10.0", 56.78: "56.8", 12345.6: "12346", 0.004567: "0.00457"} {
		if got := Figure(v); got != want {
			t.Errorf("Figure(%v) = %q; want %q", v, got, want)
		}
	}
}
