package fabric

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// address is "host:port/service" taken apart.
type address struct {
	host    string
	port    uint16
	service string
}

// parseAddress takes an address as people type, paste and save it.
func parseAddress(text string) (address, error) {
	bad := func(why string) (address, error) {
		return address{}, transport.Faultf(ErrInvalid, "%.80q is not an address: %s", text, why).
			Try(`write "host", "host:port" or "[::1]:port"`)
	}
	s := strings.TrimFunc(text, func(r rune) bool { return unicode.IsSpace(r) || r == '\ufeff' || r == '\u200b' })
	if strings.Contains(s, "://") {
		return bad("it has a URL scheme")
	}
	a := address{port: DefaultPort}
	s, a.service, _ = strings.Cut(s, "/")
	if _, err := netip.ParseAddr(s); err == nil || !strings.Contains(s, ":") {
		a.host = s
	} else if strings.HasPrefix(s, "[") && strings.HasSuffix(s, "]") {
		a.host = s[1 : len(s)-1]
	} else {
		host, port, err := net.SplitHostPort(s)
		if err != nil {
			return bad("its colons or brackets are misplaced")
		}
		n, err := strconv.ParseUint(port, 10, 16)
		if err != nil {
			return bad("its port is not a number up to 65535")
		}
		a.host, a.port = host, uint16(n)
	}
	_, err := netip.ParseAddr(a.host)
	switch {
	case strings.ContainsFunc(a.host, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }):
		return bad("it has a space or a control character")
	case err != nil && a.host != "" && (strings.ContainsAny(a.host, ":[]") || strings.Trim(a.host, "0123456789.") == ""):
		return bad("its host is neither a name nor an IP address")
	}
	return a, nil
}

// resolve returns the addresses of a's host, in the order to try them.
func (a address) resolve(ctx context.Context, timeout time.Duration) ([]netip.AddrPort, error) {
	if ip, err := netip.ParseAddr(a.host); err == nil {
		return []netip.AddrPort{netip.AddrPortFrom(ip.Unmap(), a.port)}, nil
	}
	bounded, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	ips, err := net.DefaultResolver.LookupNetIP(bounded, "ip", a.host)
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	if err != nil || len(ips) == 0 {
		why := "it has no address"
		if dns, ok := errors.AsType[*net.DNSError](err); ok {
			why = dns.Err
		}
		return nil, transport.Faultf(ErrUnreachable, "cannot resolve host %.80q: %s", a.host, why).Try("check the name, or use an IP address")
	}
	var addrs []netip.AddrPort
	for _, ip := range ips {
		if addr := netip.AddrPortFrom(ip.Unmap(), a.port); !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs, nil
}

// listenAddress resolves Config.Listen. Its IP is invalid for every address.
func listenAddress(text string, timeout time.Duration) (netip.AddrPort, error) {
	a, err := parseAddress(text)
	switch {
	case err != nil:
		return netip.AddrPort{}, err
	case a.service != "":
		return netip.AddrPort{}, transport.Faultf(ErrInvalid, "the address to listen at names a service").Try("leave out the '/' and the name, and call Service")
	case strings.TrimSpace(text) == "":
		return netip.AddrPort{}, transport.Faultf(ErrInvalid, "the address to listen at is blank").Try(`write ":port", or leave it empty to accept nobody`)
	case a.host == "" || a.host == "*":
		return netip.AddrPortFrom(netip.Addr{}, a.port), nil
	}
	addrs, err := a.resolve(context.Background(), timeout)
	if err != nil {
		return netip.AddrPort{}, err
	}
	// Like package net, prefer IPv4 where a name has both.
	return addrs[max(0, slices.IndexFunc(addrs, func(a netip.AddrPort) bool { return a.Addr().Is4() }))], nil
}
