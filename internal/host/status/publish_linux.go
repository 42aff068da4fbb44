package status

import (
	"os"
	"slices"
	"time"

	"github.com/xfab-io/xfab/internal/host/unixsock"
)

const (
	// kind holds the format's version. Fields may be added within one.
	kind = "status/1"
	// peersPerPart keeps a part within unixsock.MaxMessage.
	peersPerPart = 32
	// silenceTimeout bounds a process's silence, and answerTime its whole answer.
	silenceTimeout = 3 * time.Second
	answerTime     = 30 * time.Second
)

// part is one message of an answer: an endpoint without its peers, some peers
// of the last endpoint, or the end.
type part struct {
	Endpoint *Endpoint `json:",omitempty"`
	Peers    []Peer    `json:",omitempty"`
	End      bool      `json:",omitempty"`
}

func (p part) entries() int {
	if p.Endpoint == nil {
		return len(p.Peers)
	}
	return 1 + len(p.Endpoint.Peers) + len(p.Endpoint.Drops) + len(p.Endpoint.Lost)
}

// listen answers Collect, in the calling thread's network namespace.
func listen(snapshot func() []Endpoint) (withdraw func(), err error) {
	listener, err := unixsock.Listen(kind)
	if err != nil {
		return nil, err
	}
	return unixsock.Serve(listener, func(conn *unixsock.Conn) {
		if uid := int(conn.Peer.Uid); uid == 0 || uid == os.Geteuid() {
			_ = answer(conn, snapshot()) // the asker notices that the end is missing
		}
	}).Close, nil
}

func answer(conn *unixsock.Conn, endpoints []Endpoint) error {
	if err := conn.SetDeadline(time.Now().Add(answerTime)); err != nil {
		return err
	}
	for _, e := range endpoints {
		peers := e.Peers
		e.Peers = nil
		if err := conn.Send(part{Endpoint: &e}); err != nil {
			return err
		}
		for some := range slices.Chunk(peers, peersPerPart) {
			if err := conn.Send(part{Peers: some}); err != nil {
				return err
			}
		}
	}
	return conn.Send(part{End: true})
}
