package tcp

import (
	"cmp"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

const maxRails = 8

// WithoutOptions returns an opener that hides this package's options from open.
func WithoutOptions(open transport.Opener) transport.Opener {
	return func(cfg transport.Config) (transport.Transport, error) {
		cfg.Options = otherOptions(cfg.Options)
		return open(cfg)
	}
}

func otherOptions(all map[string]string) map[string]string {
	other := maps.Clone(all)
	delete(other, "tcp_listen")
	delete(other, "rails")
	return other
}

// options is what the user has asked for.
type options struct {
	off bool
	// takesSessions says that the listener opens at once, on port, and takes packets too.
	takesSessions bool
	port          uint16
	rails         []localRail
}

// localRail is an address of this host, with its interface.
type localRail struct {
	prefix netip.Prefix
	device string
}

func invalid(format string, args ...any) *transport.Fault {
	return transport.Faultf(transport.ErrInvalid, format, args...)
}

func parseOptions(cfg *transport.Config) (o options, err error) {
	listen, source := cfg.Options["tcp_listen"], `the option "tcp_listen"`
	if cfg.Name == "tcp" {
		if other := slices.Sorted(maps.Keys(otherOptions(cfg.Options))); len(other) > 0 || listen != "" {
			return o, invalid("there is no option %.80q", append(other, "tcp_listen")[0]).Try(`this back end has "rails", and listens at Listen's port`)
		}
		listen = "on"
	} else if listen == "" {
		listen, source = os.Getenv("XFAB_TCP_LISTEN"), "XFAB_TCP_LISTEN"
	}
	switch word := strings.ToLower(strings.TrimSpace(listen)); word {
	case "":
	case "off":
		o.off = true
	case "on":
		o.takesSessions, o.port = true, cfg.Listen.Port()
	default:
		port, err := strconv.ParseUint(strings.TrimPrefix(word, ":"), 10, 16)
		if err != nil || port == 0 {
			return o, invalid("%s is %.80q", source, listen).Try(`give a port from 1 to 65535, "on" for the endpoint's own number, or "off"`)
		}
		o.takesSessions, o.port = true, uint16(port)
	}
	names := strings.FieldsFunc(cfg.Options["rails"], func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
	switch {
	case len(names) == 0:
		return o, nil
	case o.off:
		return o, invalid(`the option "rails" needs TCP, and %s is "off"`, source).Try("leave one of them out")
	case len(names) > maxRails:
		return o, transport.Faultf(transport.ErrLimit, "%d rails are over the limit of %d", len(names), maxRails)
	}
	all, err := localAddresses()
	if err != nil {
		return o, transport.SystemFault("list the network interfaces", err)
	}
	for _, name := range names {
		addr, _, _ := strings.Cut(name, "/")
		ip, _ := netip.ParseAddr(strings.Trim(addr, "[]")) // or else it names an interface
		at := slices.IndexFunc(all, func(r localRail) bool { return r.device == name || r.prefix.Addr() == ip.Unmap() })
		if at < 0 {
			return o, invalid("the rail %.80q is neither an address of this host nor an interface that has one", name).
				Try(`"ip -brief address" lists them; a link-local address will not do`)
		}
		if !slices.Contains(o.rails, all[at]) {
			o.rails = append(o.rails, all[at])
		}
	}
	return o, nil
}

// localAddresses lists those that can be rails, IPv4 first.
func localAddresses() (all []localRail, err error) {
	interfaces, err := net.Interfaces()
	for _, i := range interfaces {
		addrs, _ := i.Addrs() // An interface that has just gone has none.
		for _, a := range addrs {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil && !prefix.Addr().IsLinkLocalUnicast() {
				all = append(all, localRail{prefix, i.Name})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b localRail) int { return cmp.Compare(a.prefix.Addr().BitLen(), b.prefix.Addr().BitLen()) })
	return all, err
}
