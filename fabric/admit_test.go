package fabric

import (
	"testing"

	"github.com/xfab-io/xfab/rma"
)

func TestAdmitHandsOverAKey(t *testing.T) {
	admit := func(p *Peer) ([]byte, error) {
		r, err := p.Endpoint().Register([]byte("welcome"), rma.Read)
		if err != nil {
			return nil, err
		}
		return r.Key().MarshalBinary()
	}
	server, ctx := open(t, Config{Listen: "127.0.0.1:0", Admit: admit}), testContext(t)
	service, err := server.Service("store", admit)
	must(t, err)
	for _, e := range []*Endpoint{server, service} {
		client := open(t, Config{})
		p, err := client.Connect(ctx, e.Addr(), nil)
		must(t, err)
		var key rma.Key
		must(t, key.UnmarshalBinary(p.Hello()))
		got := make([]byte, key.Len())
		if must(t, p.Read(ctx, key, 0, got)); string(got) != "welcome" {
			t.Errorf("read %q through %s", got, e.Addr())
		}
		if p.Endpoint() != client || e.Peers()[0].Endpoint() != e {
			t.Errorf("a peer of %s names another endpoint", e.Addr())
		}
	}
}
