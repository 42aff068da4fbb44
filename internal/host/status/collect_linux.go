package status

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/xfab-io/xfab/internal/host/unixsock"
)

const (
	// maxAsked is how many processes are asked at once.
	maxAsked = 256
	// maxEntries bounds the endpoints and peers of one answer.
	maxEntries = 1 << 17
	// maxPerUser bounds the bytes of all answers of one user. Anyone may answer,
	// and root's agent asks at every scrape of its metrics.
	maxPerUser = 256 << 20
	// entryCost is more than an endpoint, a peer or a named count takes, apart from its text.
	entryCost = 512
)

// Collect returns the endpoints in the calling thread's network namespace, by
// process id: everyone's for root, and otherwise the caller's own. A process
// that is silent for 3 s is listed with an Error.
func Collect() ([]Endpoint, error) { return collect(maxPerUser) }

func collect(perUser int64) ([]Endpoint, error) {
	names, err := unixsock.Find(kind)
	if err != nil {
		return nil, err
	}
	answers := make([][]Endpoint, len(names))
	turns := make(chan struct{}, maxAsked)
	rooms := map[uint32]*atomic.Int64{}
	var readers sync.WaitGroup
	for i, name := range names {
		turns <- struct{}{}
		conn, err := unixsock.Dial(name)
		if errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
			readers.Wait()
			if conn, err = unixsock.Dial(name); errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
				return nil, fmt.Errorf("ask the endpoints: %w: raise the limit (ulimit -n)", err)
			}
		}
		if err != nil {
			<-turns
			continue // it has just closed
		}
		room := rooms[conn.Peer.Uid]
		if room == nil {
			room = new(atomic.Int64)
			room.Store(perUser)
			rooms[conn.Peer.Uid] = room
		}
		readers.Go(func() {
			defer func() { conn.Close(); <-turns }()
			if me := os.Geteuid(); me == 0 || me == int(conn.Peer.Uid) {
				answers[i] = ask(conn, room)
				for j := range answers[i] {
					answers[i][j].ID = name
				}
			}
		})
	}
	readers.Wait()
	answers = slices.DeleteFunc(answers, func(a []Endpoint) bool { return len(a) == 0 })
	slices.SortFunc(answers, func(a, b []Endpoint) int {
		return cmp.Or(cmp.Compare(a[0].PID, b[0].PID), cmp.Compare(a[0].Addr, b[0].Addr))
	})
	return append([]Endpoint{}, slices.Concat(answers...)...), nil
}

func ask(conn *unixsock.Conn, room *atomic.Int64) []Endpoint {
	endpoints, err := read(conn, room)
	switch {
	case errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET):
		return nil // it has just closed
	case errors.Is(err, os.ErrDeadlineExceeded):
		endpoints = []Endpoint{{Error: fmt.Sprintf("no answer in %v: the process is stopped, in a debugger or starved of CPU", silenceTimeout)}}
	case err != nil:
		endpoints = []Endpoint{{Error: "unreadable answer: " + err.Error()}}
	}
	command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", conn.Peer.Pid)) // it may be hidden from us
	for i := range endpoints {
		e := &endpoints[i]
		e.PID, e.UID, e.Command = int(conn.Peer.Pid), int(conn.Peer.Uid), strings.TrimSuffix(string(command), "\n")
		e.Peers = append([]Peer{}, e.Peers...)
		if e.Drops == nil {
			e.Drops = map[string]uint64{}
		}
	}
	return endpoints
}

// read takes the size of the answer that it returns from room.
func read(conn *unixsock.Conn, room *atomic.Int64) (endpoints []Endpoint, err error) {
	var taken int64
	defer func() {
		if err != nil {
			room.Add(taken)
		}
	}()
	for entries, end := 0, time.Now().Add(answerTime); entries < maxEntries; {
		if err := conn.SetDeadline(time.Now().Add(min(silenceTimeout, time.Until(end)))); err != nil {
			return nil, err
		}
		var text json.RawMessage
		if err := conn.ReceivePlain(&text); err != nil {
			return nil, err
		}
		var p part
		if err := json.Unmarshal(text, &p); err != nil {
			return nil, err
		}
		cost := int64(len(text) + entryCost*p.entries())
		if taken += cost; room.Add(-cost) < 0 {
			return nil, errors.New("the answers of this user's processes are too long together")
		}
		switch {
		case p.End:
			return endpoints, nil
		case p.Endpoint != nil:
			endpoints = append(endpoints, *p.Endpoint)
			entries += 1 + len(p.Endpoint.Peers)
		case len(endpoints) == 0:
			return nil, errors.New("peers before any endpoint")
		default:
			last := &endpoints[len(endpoints)-1]
			last.Peers = append(last.Peers, p.Peers...)
			entries += len(p.Peers)
		}
	}
	return nil, fmt.Errorf("more than %d endpoints and peers", maxEntries)
}
