package status

import (
	"os"
	"slices"
	"strconv"
	"sync"
)

type publication struct {
	id       string
	snapshot func() []Endpoint
}

// published holds this process's endpoints, oldest first.
var published struct {
	sync.Mutex
	all   []*publication
	count int
}

// Publish shows what snapshot returns to Local and, unless it fails, to Collect. It
// costs nothing until asked. withdraw is never nil, and waits for Collect's calls of snapshot.
func Publish(snapshot func() []Endpoint) (withdraw func(), err error) {
	stop, err := listen(snapshot)
	published.Lock()
	defer published.Unlock()
	published.count++
	p := &publication{strconv.Itoa(published.count), snapshot}
	published.all = append(published.all, p)
	return func() {
		if err == nil {
			stop()
		}
		published.Lock()
		defer published.Unlock()
		published.all = slices.DeleteFunc(published.all, func(other *publication) bool { return other == p })
	}, err
}

// Local returns this process's endpoints, on any system.
func Local() (endpoints []Endpoint) {
	published.Lock()
	all := slices.Clone(published.all)
	published.Unlock()
	for _, p := range all {
		for _, e := range p.snapshot() {
			e.ID, e.PID, e.UID = p.id, os.Getpid(), os.Geteuid()
			endpoints = append(endpoints, e)
		}
	}
	return endpoints
}
