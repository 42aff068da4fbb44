// Package sim is a network on a virtual clock, on which real endpoints run.
// Everything that happens is drawn from one seed, so a failure can be replayed.
// Its tests check the endpoints against a model of their promises.
package sim

import (
	"container/heap"
	"math/rand/v2"
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// World is the clock, the dice and the hosts.
type World struct {
	*rand.Rand
	// Entropy is the source of Rand, for those who need bytes.
	Entropy *rand.ChaCha8
	Weather Weather
	// Tap, if set, sees every packet that is sent, and may change it or, by
	// returning false, drop it.
	Tap func(*Packet) bool

	now    mono.Time
	agenda agenda
	serial uint64
	hosts  []*Host
}

// NewWorld returns an empty world with a perfect network.
func NewWorld(seed uint64) *World {
	var key [32]byte
	for i := range 8 {
		key[i] = byte(seed >> (8 * i))
	}
	entropy := rand.NewChaCha8(key)
	return &World{Rand: rand.New(entropy), Entropy: entropy, now: mono.Time(time.Hour), Weather: Weather{Delay: 5 * time.Microsecond}}
}

// Now is the virtual time.
func (w *World) Now() mono.Time { return w.now }

// After plans a call of do.
func (w *World) After(d time.Duration, do func()) {
	w.serial++
	heap.Push(&w.agenda, event{w.now.Add(d), w.serial, do})
}

// Run lets up to limit pass, until done is true, and reports whether it is.
// done may be nil.
func (w *World) Run(limit time.Duration, done func() bool) bool {
	end := w.now.Add(limit)
	for done == nil || !done() {
		if len(w.agenda) == 0 || w.agenda[0].at > end {
			w.now = end
			return false
		}
		e := heap.Pop(&w.agenda).(event)
		w.now = e.at
		e.do()
	}
	return true
}

// Chance is true with the probability p.
func (w *World) Chance(p float64) bool { return p > 0 && w.Float64() < p }

// UpTo draws a time below d.
func (w *World) UpTo(d time.Duration) time.Duration { return time.Duration(w.Int64N(int64(d) + 1)) }

type event struct {
	at     mono.Time
	serial uint64
	do     func()
}

// agenda implements heap.Interface. Events of the same time keep their order.
type agenda []event

func (a agenda) Len() int      { return len(a) }
func (a agenda) Swap(i, j int) { a[i], a[j] = a[j], a[i] }
func (a *agenda) Push(x any)   { *a = append(*a, x.(event)) }

func (a agenda) Less(i, j int) bool {
	return a[i].at < a[j].at || a[i].at == a[j].at && a[i].serial < a[j].serial
}

func (a *agenda) Pop() any {
	last := (*a)[len(*a)-1]
	*a = (*a)[:len(*a)-1]
	return last
}
