//go:build ofi && linux && cgo

package ofi

import (
	"math"
	"os"
	"strconv"
	"strings"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

const (
	gniReadAlign = 4
	// cookieVariable is where launchers put a job's cookies, parted by colons.
	cookieVariable = "PMI_GNI_COOKIE"

	shareCookie = "launch both jobs in one protection domain (apmgr pdomain -c NAME, then aprun -p NAME) or with one DRC credential, " +
		"and give both its cookie as the option cookie=N"
)

// findCookie takes the cookie from the options or the launcher. With neither,
// the provider asks the system for the job's own, and does not tell it: the
// cookie in the address of an unbound endpoint is zero.
func (p *profile) findCookie(options map[string]string) error {
	text, set := options[optionCookie]
	p.cookieSource = "the option " + optionCookie
	if !set {
		text, _, _ = strings.Cut(os.Getenv(cookieVariable), ":")
		if strings.TrimSpace(text) == "" {
			return nil
		}
		p.cookieSource = cookieVariable
	}
	if p.cookie, p.hasCookie = parseCookie(text); !p.hasCookie {
		return transport.Faultf(transport.ErrInvalid, "%s is %q, which is no cookie", p.cookieSource, text).
			Try("give a 32-bit number, in decimal or after 0x in hexadecimal")
	}
	return nil
}

// parseCookie also takes the negative numbers of tools that print a cookie as a C int.
func parseCookie(text string) (uint32, bool) {
	text = strings.ToLower(strings.TrimSpace(text))
	if digits, hex := strings.CutPrefix(text, "0x"); hex {
		n, err := strconv.ParseUint(digits, 16, 32)
		return uint32(n), err == nil
	}
	n, err := strconv.ParseInt(text, 10, 64)
	return uint32(n), err == nil && n >= math.MinInt32 && n <= math.MaxUint32
}

func cookieNotGranted(p *profile) error {
	return transport.Faultf(transport.ErrAuth, "this job was not given the gni cookie that %s names", p.cookieSource).Try(shareCookie)
}
