package stream_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/stream"
	"github.com/xfab-io/xfab/rma"
)

func TestConnectionsOutliveTheirListener(t *testing.T) {
	r := loopback(t, fabric.Config{})
	a, b := r.pair(t)
	unaccepted, err := r.dial(t.Context(), "", "")
	must(t, err)
	must(t, r.listener.Close())
	if _, err := r.listener.Accept(); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Accept after Close: %v", err)
	}
	if _, err := unaccepted.Read(make([]byte, 1)); !errors.Is(err, fabric.ErrPeerClosed) {
		t.Errorf("Read of a connection that was never accepted: %v", err)
	}
	if _, err := r.dial(t.Context(), "", ""); !errors.Is(err, fabric.ErrRejected) {
		t.Errorf("Dial after Close: %v", err)
	}

	again := listen(t, r.server, r.client)
	c, d := again.pair(t)
	_, err = a.Write([]byte("x"))
	must(t, err)
	_, err = b.Read(make([]byte, 1))
	must(t, err)

	must(t, errors.Join(a.Close(), b.Close(), c.Close(), d.Close(), unaccepted.Close(), again.listener.Close()))
	eventually(t, "the name is free", func() bool {
		_, err := r.server.Service("test", nil)
		return err == nil
	})
}

func TestClosingTheEndpointEndsAccept(t *testing.T) {
	r := loopback(t, fabric.Config{})
	wait := start(t, r.server.Close)
	if _, err := r.listener.Accept(); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Accept: %v", err)
	}
	wait()
}

func TestStreamsAndMessagesStayApart(t *testing.T) {
	r := loopback(t, fabric.Config{})
	a, b := r.pair(t)
	peer, err := r.client.Connect(t.Context(), r.server.Addr(), nil)
	must(t, err)
	_, err = a.Write([]byte("stream"))
	must(t, errors.Join(err, a.CloseWrite(), peer.Send(t.Context(), 0, []byte("message"))))
	buf := make([]byte, 16)
	if m, err := r.server.Recv(t.Context(), fabric.Match{Ignore: fabric.AnyTag}, buf); err != nil || string(buf[:m.Len]) != "message" {
		t.Errorf("received %q, %v", buf, err)
	}
	if got, err := io.ReadAll(b); err != nil || string(got) != "stream" {
		t.Errorf("read %q, %v", got, err)
	}
}

func TestMistakesAreExplained(t *testing.T) {
	r := loopback(t, fabric.Config{})
	plain, err := r.server.Service("plain", nil)
	must(t, err)
	dial := func(ep *fabric.Endpoint, addr string) error {
		_, err := stream.Dial(t.Context(), ep, addr)
		return err
	}
	listen := func(ep *fabric.Endpoint, name string) error {
		_, err := stream.Listen(ep, name)
		return err
	}
	_, connected := r.client.Connect(t.Context(), r.listener.Addr().String(), nil)
	for _, c := range []struct {
		err, kind error
		says      string
	}{
		{dial(r.client, r.server.Addr()), fabric.ErrInvalid, "host:port/name"},
		{dial(r.client, r.server.Addr()+"/other"), fabric.ErrRefused, "other"},
		{dial(r.client, plain.Addr()), fabric.ErrRefused, "stream.Listen"},
		{dial(nil, plain.Addr()), fabric.ErrInvalid, "Open"},
		{connected, fabric.ErrRejected, "stream.Dial"},
		{listen(r.server, ""), fabric.ErrInvalid, "name"},
		{listen(r.server, "test"), fabric.ErrInvalid, "test"},
		{listen(nil, "test"), fabric.ErrInvalid, "Open"},
	} {
		if !errors.Is(c.err, c.kind) || !strings.Contains(c.err.Error(), c.says) {
			t.Errorf("got %v; want %v that says %q", c.err, c.kind, c.says)
		}
	}
}

func TestHTTP(t *testing.T) {
	for name, major := range map[string]int{"plain": 1, "tls": 1, "h2": 2} {
		t.Run(name, func(t *testing.T) {
			r := loopback(t, fabric.Config{})
			echo := func(w http.ResponseWriter, req *http.Request) {
				body, _ := io.ReadAll(req.Body)
				_, _ = w.Write(body)
			}
			server := &httptest.Server{Listener: r.listener, Config: &http.Server{Handler: http.HandlerFunc(echo)}, EnableHTTP2: major == 2}
			url := "https://example.com/" // the name in httptest's certificate; every dial goes to the rig
			if name == "plain" {
				url = "http://example.com/"
				server.Start()
			} else {
				server.StartTLS()
			}
			defer server.Close()
			client := server.Client()
			client.Transport.(*http.Transport).DialContext = r.dial

			var clients sync.WaitGroup
			for seed := range 4 {
				clients.Go(func() {
					for _, size := range []int{0, 1, 5000, 1 << 20} {
						body := make([]byte, size)
						_, _ = noise(byte(seed)).Read(body)
						resp, err := client.Post(url, "", bytes.NewReader(body))
						if err != nil {
							t.Error(err)
							return
						}
						got, err := io.ReadAll(resp.Body)
						if err = errors.Join(err, resp.Body.Close()); err != nil || !bytes.Equal(got, body) || resp.ProtoMajor != major {
							t.Errorf("%s gave %d of %d bytes, %v", resp.Proto, len(got), size, err)
						}
					}
				})
			}
			clients.Wait()
		})
	}
}

// Config.Admit is not asked about a stream's dialer.
func TestAStreamsDialerReachesNoRegion(t *testing.T) {
	r, ctx := loopback(t, fabric.Config{}), t.Context()
	region, err := r.server.Alloc(64<<10, rma.Read|rma.Write|rma.Atomic)
	must(t, err)
	p, err := r.client.Connect(ctx, r.listener.Addr().String(), []byte("xfab stream 2"))
	must(t, err)
	key, buf := region.Key(), make([]byte, 64<<10)
	_, err = p.FetchAdd(ctx, key, 0, 1)
	for i, err := range []error{err, p.Read(ctx, key, 0, buf), p.Write(ctx, key, 0, buf), p.WriteNotify(ctx, key, 0, buf[:1], 0, nil)} {
		if !errors.Is(err, rma.ErrBadKey) {
			t.Errorf("access %d: %v", i, err)
		}
	}
}
