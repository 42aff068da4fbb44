package tcp

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

func TestOptionsAsPeopleTypeThem(t *testing.T) {
	all, err := localAddresses()
	var loopback []localRail
	for _, r := range all {
		if r.prefix.Addr().String() == "127.0.0.1" {
			loopback = append(loopback, r)
		}
	}
	if len(loopback) != 1 {
		t.Fatalf("the loopback addresses are %v: %v", loopback, err)
	}
	lo, at := loopback[0].device, func(port uint16) options { return options{takesSessions: true, port: port} }
	for _, c := range []struct {
		backend, listen, env, rails string
		want                        options
		refusal                     string
	}{
		{},
		{listen: "7000", want: at(7000)},
		{listen: " :7000 ", env: "off", want: at(7000)},
		{env: "7000\n", want: at(7000)},
		{listen: "On", want: at(99)},
		{listen: "OFF", env: "7000", want: options{off: true}},
		{env: "off", want: options{off: true}},
		{backend: "tcp", env: "off", want: at(99)},
		{listen: "0", refusal: "from 1 to 65535"},
		{listen: "65536", refusal: "from 1 to 65535"},
		{listen: "0.0.0.0:7000", refusal: `"tcp_listen" is "0.0.0.0:7000"`},
		{env: "yes", refusal: `XFAB_TCP_LISTEN is "yes"`},
		{backend: "tcp", listen: "7000", refusal: `no option "tcp_listen"`},

		{rails: " , "},
		{rails: lo, want: options{rails: loopback}},
		{rails: "127.0.0.1, " + lo + " [::ffff:127.0.0.1],", want: options{rails: loopback}},
		{rails: "127.0.0.1/8", want: options{rails: loopback}}, // as "ip address" prints it
		{rails: lo + ",eht1", refusal: `"eht1" is neither`},
		{rails: "192.0.2.77", refusal: `"192.0.2.77" is neither`},
		{rails: "\x1b[2J", refusal: `"\x1b[2J" is neither`},
		{rails: "a b c d e f g h i", refusal: "limit of 8"},
		{rails: lo, env: "off", refusal: "needs TCP, and XFAB_TCP_LISTEN"},
	} {
		t.Setenv("XFAB_TCP_LISTEN", c.env)
		cfg := transport.Config{Name: c.backend, Listen: netip.MustParseAddrPort("127.0.0.1:99"), Options: map[string]string{"tcp_listen": c.listen, "rails": c.rails}}
		got, err := parseOptions(&cfg)
		if c.refusal != "" && (err == nil || !strings.Contains(err.Error(), c.refusal)) || c.refusal == "" && (err != nil || !reflect.DeepEqual(got, c.want)) {
			t.Errorf("%+v gives %+v, %v", c, got, err)
		}
	}
}
