package unixsock

import (
	"testing"

	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestOnlyTheOtherEndIsVouchedFor(t *testing.T) {
	labtest.Must(t, labtest.Namespace(t, "host").Do(func() error {
		listener, err := Listen("test")
		if err != nil {
			return err
		}
		defer listener.Close()
		var clients, servers [3]*Conn
		for i := range clients {
			if clients[i], err = Dial(listener.Addr().String()); err != nil {
				return err
			}
			defer clients[i].Close()
			accepted, err := listener.AcceptUnix()
			if err != nil {
				return err
			}
			defer accepted.Close()
			servers[i] = &Conn{UnixConn: accepted}
		}
		by := func(server *Conn) func(int) error {
			return func(self int) error {
				_ = server.Vouch(self) // the client goes by the mark alone
				return nil
			}
		}
		if !clients[0].AskToVouch(by(servers[0])) {
			t.Error("its own server could not vouch")
		}
		if clients[1].AskToVouch(by(servers[0])) {
			t.Error("another connection's server could vouch")
		}
		if clients[2].AskToVouch(func(int) error { return nil }) {
			t.Error("a server that did nothing has vouched")
		}
		return nil
	}))
}
