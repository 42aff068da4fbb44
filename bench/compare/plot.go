//go:build linux

package main

import (
	"fmt"
	"html"
	"math"
	"strconv"
	"strings"

	"github.com/xfab-io/xfab/bench"
)

// The canvas, and the edges of the plot within it.
const (
	canvasWidth, canvasHeight = 800, 430
	left, right, top, bottom  = 64, 620, 56, 376
)

// palette is Okabe and Ito's, which readers who confuse colours can tell apart.
var palette = []string{"#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7", "#000000"}

const plotFile = "latency.svg"

// plot returns the sweep as an SVG, or nothing if it was not measured.
func (r *report) plot() string {
	points := make([][]spread, len(sweep))
	low, high := math.Inf(1), 0.0
	for i, s := range sweep {
		for _, size := range sweepSizes {
			p := median.over(r.Rows[s.rowName(size)])
			if points[i] = append(points[i], p); p.Min > 0 {
				low, high = min(low, p.Min), max(high, p.Max)
			}
		}
	}
	if high == 0 {
		return ""
	}
	return draw(points, logTicks(low, high))
}

// logTicks returns at least two steps of 1, 2 and 5 that enclose low and high.
func logTicks(low, high float64) (ticks []float64) {
	for decade := int(math.Floor(math.Log10(low))) - 1; ; decade++ {
		for _, digit := range []float64{1, 2, 5} {
			tick := digit * math.Pow10(decade)
			if tick <= low {
				ticks = nil
			}
			if ticks = append(ticks, tick); tick >= high && len(ticks) > 1 {
				return ticks
			}
		}
	}
}

// draw plots each series' medians on logarithmic axes, with a bar for the range of the rounds.
func draw(points [][]spread, ticks []float64) string {
	scale := func(v, from, to, start, end float64) float64 {
		return start + (end-start)*math.Log(v/from)/math.Log(to/from)
	}
	x := func(size int) float64 {
		return scale(float64(size), float64(sweepSizes[0]), float64(sweepSizes[len(sweepSizes)-1]), left+16, right-16)
	}
	y := func(v float64) float64 { return scale(v, ticks[0], ticks[len(ticks)-1], bottom, top) }

	var b strings.Builder
	add := func(format string, args ...any) { fmt.Fprintf(&b, format+"\n", args...) }
	label := func(x, y float64, attributes, text string) {
		add(`<text x="%.1f" y="%.1f" %s>%s</text>`, x, y, attributes, html.EscapeString(text))
	}
	add(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="13" fill="#222">`, canvasWidth, canvasHeight)
	add(`<rect width="%d" height="%d" fill="#fff"/>`, canvasWidth, canvasHeight)
	label(left, 22, `font-size="16" font-weight="bold"`, "Send latency, half a round trip, in µs")
	label(left, 41, `fill="#555"`, "On a veth; lower is better. Medians, with the range of the rounds. Both axes are logarithmic.")
	for _, tick := range ticks {
		add(`<path d="M%d %.1fH%d" stroke="#ddd"/>`, left, y(tick), right)
		label(left-8, y(tick)+4, `text-anchor="end"`, strconv.FormatFloat(tick, 'f', -1, 32))
	}
	for i := 0; i < len(sweepSizes); i += 3 {
		size := sweepSizes[i]
		add(`<path d="M%.1f %dV%d" stroke="#eee"/>`, x(size), top, bottom)
		label(x(size), bottom+20, `text-anchor="middle"`, bench.FormatSize(size))
	}
	label((left+right)/2, bottom+42, `text-anchor="middle" fill="#555"`, "message size")

	for i, s := range sweep {
		stroke := fmt.Sprintf(`stroke="%s" fill="none"`, palette[i%len(palette)])
		line := stroke + ` stroke-width="2"`
		if !strings.HasPrefix(s.label, "xfab") {
			line += ` stroke-dasharray="6 4"`
		}
		var corners []string
		for j, p := range points[i] {
			if at := x(sweepSizes[j]); p.Min > 0 {
				corners = append(corners, fmt.Sprintf("%.1f,%.1f", at, y(p.Median)))
				add(`<path d="M%.1f %.1fV%.1f" %s/>`, at+float64(i-len(sweep)/2), y(p.Min), y(p.Max), stroke)
				add(`<circle cx="%.1f" cy="%.1f" r="2" fill="%s"/>`, at, y(p.Median), palette[i%len(palette)])
			}
		}
		if corners != nil {
			legend := float64(top + 12 + 22*i)
			add(`<polyline points="%s" %s/>`, strings.Join(corners, " "), line)
			add(`<path d="M%d %.0fh28" %s/>`, right+14, legend, line)
			label(right+48, legend+4, "", s.label)
		}
	}
	add("</svg>")
	return b.String()
}
