package bench

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
)

var (
	quantity = regexp.MustCompile(`^\+?([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)[\s\p{Zs}]*(\pL*)$`)
	sweep    = regexp.MustCompile(`^(.+?)(?:\.\.\.?|[-–:])(.+)$`)
	// In "4,096" the comma does not separate two sizes.
	groupedDigits = regexp.MustCompile(`[0-9],0[0-9]`)
	// innerComma matches what may be one number, as "1,5k" and "65,536" may.
	innerComma = regexp.MustCompile(`^\s*([0-9]+),([0-9]+)([\s\p{Zs}]*\pL*)\s*$`)
)

// sizeUnit returns the bytes in a lower-case unit, or 0. Every spelling is binary, as in perftest and fi_pingpong.
func sizeUnit(name string) float64 {
	if name == "byte" || name == "bytes" {
		name = "b"
	} else if strings.HasSuffix(name, "i") {
		name += "b"
	}
	n, _ := units.RAMInBytes("1" + name) // -1 if it is no unit
	return float64(max(n, 0))
}

var timeUnits = map[string]time.Duration{
	"ns": time.Nanosecond, "nsec": time.Nanosecond,
	"us": time.Microsecond, "µs": time.Microsecond, "μs": time.Microsecond, "usec": time.Microsecond,
	"ms": time.Millisecond, "msec": time.Millisecond,
	"s": time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
	"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
	"h": time.Hour, "hour": time.Hour, "hours": time.Hour,
}

var countUnits = map[string]float64{"": 1, "k": 1e3, "m": 1e6, "g": 1e9}

// IsUnit reports whether word is a unit of size or time, such as "MiB".
func IsUnit(word string) bool {
	word = strings.ToLower(word)
	return word != "" && (sizeUnit(word) != 0 || timeUnits[word] != 0)
}

// split parts "1.5 MiB" into 1.5 and "mib".
func split(text string) (number float64, unit string, ok bool) {
	m := quantity.FindStringSubmatch(strings.TrimSpace(text))
	if m == nil {
		return 0, "", false
	}
	number, err := strconv.ParseFloat(strings.ReplaceAll(m[1], "_", ""), 64)
	return number, strings.ToLower(m[2]), err == nil
}

// ParseSize reads a size such as "64", "4k", "4KiB" or "1.5 MiB", of 1 to limit bytes.
func ParseSize(text string, limit int) (int, error) { return ParseSizeWithin(text, 1, limit) }

// ParseSizeWithin is ParseSize for least to limit bytes.
func ParseSizeWithin(text string, least, limit int) (int, error) {
	number, unit, ok := split(text)
	size := number * sizeUnit(unit)
	switch {
	case !ok || sizeUnit(unit) == 0:
		return 0, notA(text, "size such as 64, 4k or 1MiB")
	case size < float64(least):
		return 0, fmt.Errorf("%q is too small; give at least %s", text, FormatSize(least))
	case size > float64(limit):
		return 0, fmt.Errorf("%q is too large; give at most %s", text, FormatSize(limit))
	case size != math.Trunc(size):
		return 0, fmt.Errorf("%q is not a whole number of bytes; %.0f is the nearest", text, size)
	}
	return int(size), nil
}

// notA is the error for text that cannot be read.
func notA(text, what string) error {
	if innerComma.MatchString(text) {
		return fmt.Errorf("%q is not a %s; write a fraction with a point, and thousands with no mark", text, what)
	}
	return fmt.Errorf("%q is not a %s", text, what)
}

// checkComma fails if two neighbours in a list make as much sense as one size: a
// whole number of bytes with a decimal comma, or a power of two with its digits grouped.
func checkComma(first, second string) error {
	text := first + "," + second
	m := innerComma.FindStringSubmatch(text)
	if m == nil {
		return nil
	}
	one, unit := m[1]+"."+m[2]+m[3], strings.TrimSpace(m[3])
	if unit == "" {
		one = m[1] + m[2]
	}
	size, err := ParseSize(one, MaxSize)
	if err == nil && (unit != "" && size > 1<<10 || len(m[2]) == 3 && size&(size-1) == 0) {
		return fmt.Errorf("%q is ambiguous; write %s for one size, or %sB,%s%s for two", text, one, m[1], m[2], unit)
	}
	return nil
}

// ParseSizes reads a list of sizes and sweeps. The sweep "64..1k" doubles from
// its first size and ends with its last.
func ParseSizes(text string) ([]int, error) {
	if groupedDigits.MatchString(text) {
		return nil, errors.New("a comma separates sizes, so write each without one, as in 4096,65536")
	}
	var sizes []int
	previous := ""
	for item := range strings.SplitSeq(text, ",") {
		from, to := item, item
		if m := sweep.FindStringSubmatch(strings.TrimSpace(item)); m != nil {
			from, to = m[1], m[2]
		}
		if err := checkComma(previous, from); err != nil {
			return nil, err
		}
		previous = to
		first, err := ParseSize(from, MaxSize)
		if err != nil {
			return nil, err
		}
		last, err := ParseSize(to, MaxSize)
		if err != nil {
			return nil, err
		}
		if first > last {
			return nil, fmt.Errorf("the sweep %q runs backwards; put the smaller size first", item)
		}
		for size := first; size < last; size *= 2 {
			sizes = append(sizes, size)
		}
		sizes = append(sizes, last)
	}
	return sizes, nil
}

// ParseDuration reads a time such as "2s", "500 ms" or "1m30s". A bare number
// counts in units of bare, and if that is zero only "0" may lack a unit.
func ParseDuration(text string, bare time.Duration) (time.Duration, error) {
	number, name, ok := split(text)
	unit := timeUnits[name]
	if name == "" {
		unit = bare
	}
	switch {
	case ok && name == "" && number == 0:
		return 0, nil
	case ok && name == "" && bare == 0:
		return 0, fmt.Errorf("%q needs a unit, as in 50us or 1ms", text)
	case ok && number*float64(unit) >= math.MaxInt64/4:
		return 0, fmt.Errorf("%q is too long; give less than 70 years", text)
	case ok && unit != 0:
		return time.Duration(math.Round(number * float64(unit))), nil
	}
	d, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
	if err != nil || d < 0 || d >= math.MaxInt64/4 {
		return 0, notA(text, "time such as 2s or 500ms")
	}
	return d, nil
}

// ParseCount reads a number of operations such as "1000", "1,000,000" or "1M". Its units are decimal.
func ParseCount(text string) (int64, error) {
	number, unit, ok := split(thousands.ReplaceAllString(text, "$1"))
	count := math.Round(number*countUnits[unit]*1e3) / 1e3
	if !ok || count < 1 || count > 1e15 || count != math.Trunc(count) {
		return 0, fmt.Errorf("%q is not a count such as 1000 or 1M", text)
	}
	return int64(count), nil
}

var thousands = regexp.MustCompile(`,([0-9]{3})\b`)

// FormatSize writes a size exactly, in the largest unit that divides it.
func FormatSize(size int) string {
	names := []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for size > 0 && size%1024 == 0 && len(names) > 1 {
		size, names = size/1024, names[1:]
	}
	return fmt.Sprint(size, " ", names[0])
}

// Figure writes a measured number to three significant digits, with no exponent.
func Figure(v float64) string {
	decimals := 0
	if v != 0 {
		decimals = min(max(2-int(math.Floor(math.Log10(math.Abs(v)*1.0005))), 0), 6)
	}
	return strconv.FormatFloat(v, 'f', decimals, 64)
}
