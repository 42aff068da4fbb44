//go:build provider

package provider

import (
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/secretfile"
)

// A host is an xfab endpoint. An FI_EP_RDM endpoint has one to itself; a passive
// endpoint shares one with the connections that it accepted.
type host struct {
	*fabric.Endpoint
	name   netip.AddrPort
	limits fabric.Limits
	users  atomic.Int32
}

// openHost opens a host at src, with one user. Without admit it accepts nobody.
func openHost(src netip.AddrPort, admit func(*fabric.Peer) ([]byte, error)) (*host, error) {
	cfg, err := configFromEnvironment()
	if err != nil {
		return nil, err
	}
	if admit != nil {
		cfg.Listen, cfg.Admit = src.String(), admit
	}
	endpoint, err := fabric.Open(cfg)
	if err != nil {
		return nil, err
	}
	h := &host{Endpoint: endpoint, name: src, limits: endpoint.Limits()}
	if bound, err := netip.ParseAddrPort(endpoint.Addr()); err == nil {
		ip := src.Addr()
		if ip.IsUnspecified() && bound.Addr().Is6() == ip.Is6() {
			ip = bound.Addr().WithZone("")
		}
		h.name = netip.AddrPortFrom(ip, bound.Port())
	}
	h.users.Store(1)
	return h, nil
}

// release closes the host with its last user. It may wait for the network.
func (h *host) release() {
	if h.users.Add(-1) == 0 {
		if err := h.Close(); err != nil {
			LogFailure(err.Error())
		}
	}
}

func configFromEnvironment() (cfg fabric.Config, err error) {
	cfg = fabric.Config{Backend: strings.ToLower(strings.TrimSpace(Param("backend"))), Logger: slog.New(slog.NewTextHandler(logWriter{}, nil))}
	if text := strings.TrimSpace(Param("peer_timeout")); text != "" {
		if cfg.PeerTimeout, err = time.ParseDuration(strings.ReplaceAll(text, " ", "")); err != nil || cfg.PeerTimeout <= 0 {
			return cfg, badSetting("PEER_TIMEOUT", fmt.Errorf("%q is not a positive duration with its unit, such as 30s", text))
		}
	}
	if path := Param("secret_file"); path != "" {
		if cfg.Secret, err = secretfile.Read(path, os.Stdin); err != nil {
			return cfg, badSetting("SECRET_FILE", err)
		}
	}
	return cfg, nil
}

func badSetting(name string, fault error) error {
	return fmt.Errorf("xfab: FI_XFAB_%s: %w: %w", name, fabric.ErrInvalid, fault)
}
