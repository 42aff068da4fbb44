package fabric

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"maps"
	"strings"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/poller"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/shm"
	"github.com/xfab-io/xfab/fabric/internal/transport/tcp"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/text"
)

const (
	defaultPeerTimeout = 5 * time.Second
	defaultSpin        = 200 * time.Microsecond
	minPeerTimeout     = 10 * time.Millisecond
	maxPeerTimeout     = 365 * 24 * time.Hour
)

// Open opens an endpoint. It accepts peers and serves their RMA from now until
// Close, whether or not the program calls it again.
func Open(cfg Config) (*Endpoint, error) {
	logs := new(logQueue)
	cfg.Logger = logs.logger(cfg.Logger)
	d, err := newDriver(&cfg, logs)
	if err != nil {
		logs.flush()
		return nil, &OpError{Op: "open", Addr: text.Escape(cfg.Listen), Device: text.Escape(cfg.Device), Err: err}
	}
	e := newEndpoint(d, d.engine.Root(), d.addr, cfg.Admit)
	d.unpublish = e.publishStatus(&cfg)
	go d.run()
	return e, nil
}

func newDriver(cfg *Config, logs *logQueue) (*driver, error) {
	name := cmp.Or(strings.ToLower(strings.TrimSpace(cfg.Backend)), "auto")
	opens, err := findBackend(name)
	if err != nil {
		return nil, err
	}
	timeout := cmp.Or(cfg.PeerTimeout, defaultPeerTimeout)
	if timeout < minPeerTimeout {
		return nil, transport.Faultf(ErrInvalid, "a PeerTimeout of %v is under the least, %v", timeout, minPeerTimeout).
			Try("give it a unit, as in 5*time.Second")
	}
	if len(cfg.Name) > maxName {
		return nil, transport.Faultf(ErrInvalid, "a Name of %d bytes is over the limit of %d", len(cfg.Name), maxName).Try("shorten it")
	}
	if cfg.Secret != nil && len(cfg.Secret) == 0 {
		return nil, transport.Faultf(ErrInvalid, "the Secret is empty, which would protect nothing").
			Try("check where it was read from, or leave it nil")
	}
	setup := engine.Config{
		Transport: transport.Config{
			Name: name, Device: strings.TrimSpace(cfg.Device), Secret: bytes.Clone(cfg.Secret),
			PeerTimeout: min(timeout, maxPeerTimeout), Options: maps.Clone(cfg.Options), Logger: cfg.Logger,
		},
		Listen: cfg.Listen != "", MaxPeers: cfg.MaxPeers, Budget: cfg.Budget, Now: mono.Now(),
	}
	if setup.Listen {
		if setup.Transport.Listen, err = listenAddress(cfg.Listen, timeout); err != nil {
			return nil, err
		}
	}
	_, _ = rand.Read(setup.Seed[:]) // never fails
	sleeper, err := poller.New()
	if err != nil {
		return nil, transport.SystemFault("prepare to sleep", err)
	}
	setup.Transport.Poller = sleeper
	e, err := engine.New(setup, opens...)
	if err != nil {
		sleeper.Close()
		return nil, err
	}
	setup, info := e.Config(), e.Network().Info()
	return &driver{
		engine: e, network: e.Network(), bulk: e.Bulk(), sleeper: sleeper, logs: logs, name: name, addr: e.Network().Addr().String(),
		spin: cmp.Or(cfg.Spin, defaultSpin),
		limits: Limits{
			MaxEager: engine.MaxEager, MaxSize: engine.MaxSize, MaxPieces: engine.MaxPieces, MaxHello: engine.MaxHello, MaxPeers: setup.MaxPeers,
			MaxRegions: engine.MaxRegions, MaxQueued: maxQueued, Budget: setup.Budget,
			PeerTimeout: setup.Transport.PeerTimeout, CoherentAtomics: info.CoherentAtomics, Encrypted: info.Encrypted,
		},
		background: waiter{signal: make(chan struct{}, 1)},
		exited:     make(chan struct{}),
		finished:   make(chan struct{}),
		regions:    map[*openRegion]struct{}{},
	}, nil
}

func findBackend(name string) ([]transport.Opener, error) {
	switch name {
	case "auto":
		return []transport.Opener{tcp.WithoutOptions(shm.Over(udp.Open)), tcp.Open}, nil
	case "xdp", "udp", "shm":
		return []transport.Opener{shm.Over(udp.Open)}, nil
	case "tcp":
		return []transport.Opener{tcp.Open}, nil
	}
	family, _, _ := strings.Cut(name, ":")
	if open := transport.Lookup(family); open != nil {
		return []transport.Opener{open}, nil
	}
	if tag, known := map[string]string{"verbs": "verbs", "gni": "ofi", "ofi": "ofi"}[family]; known {
		return nil, transport.Faultf(ErrUnsupported, "back end %q is not linked into this program", name).
			Try(`import _ "github.com/xfab-io/xfab/fabric/%s" and build with cgo and -tags %[1]s`, tag)
	}
	return nil, transport.Faultf(ErrUnsupported, "there is no back end %.80q", name).Try("use auto, xdp, udp, shm, tcp, verbs, gni or ofi:PROVIDER")
}
