package metrics

import (
	"strconv"
	"sync"

	"github.com/xfab-io/xfab/internal/host/status"
)

// identity is what a restart of an endpoint's program leaves as it was.
type identity struct {
	name, addr string
	uid        int
}

// labelled is an identity, and the same with the number that tells it from its like.
type labelled struct{ own, shown identity }

// Endpoints remembers the labels of endpoints from one scrape to the next, so that
// each keeps them while others come and go, and while it does not answer.
type Endpoints struct {
	mu    sync.Mutex
	known map[string]labelled // by ID
}

// label returns the labels of each endpoint, by ID. Of those that are alike, a
// newcomer gets the first free name of "x", "x#2", "x#3" and so on.
func (x *Endpoints) label(endpoints []status.Endpoint) map[string]labelled {
	x.mu.Lock()
	defer x.mu.Unlock()
	labels, taken := map[string]labelled{}, map[identity]bool{}
	for _, e := range endpoints {
		if l, ok := x.known[e.ID]; ok && (e.Error != "" || l.own == identify(e)) {
			labels[e.ID], taken[l.shown] = l, true
		}
	}
	tried := map[identity]int{}
	for _, e := range endpoints {
		if _, ok := labels[e.ID]; ok {
			continue
		}
		own := identify(e)
		shown := own
		for taken[shown] {
			tried[own]++
			shown.name = own.name + "#" + strconv.Itoa(tried[own]+1)
		}
		labels[e.ID], taken[shown] = labelled{own, shown}, true
	}
	x.known = labels
	return labels
}

func identify(e status.Endpoint) identity {
	switch {
	case e.Name == "":
		return identity{name: e.Command, uid: e.UID}
	case e.FixedPort:
		return identity{e.Name, e.Addr, e.UID}
	}
	return identity{name: e.Name, uid: e.UID}
}
