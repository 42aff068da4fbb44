package udp

import (
	"container/heap"

	"github.com/xfab-io/xfab/internal/mono"
)

// timers is a heap of all sessions, by when they are due.
type timers []*conn

func (t timers) due() mono.Time {
	if len(t) == 0 {
		return mono.Never
	}
	return t[0].due
}

func (t *timers) add(c *conn)    { heap.Push(t, c) }
func (t *timers) remove(c *conn) { heap.Remove(t, c.index) }

func (t *timers) move(c *conn, due mono.Time) {
	c.due = due
	heap.Fix(t, c.index)
}

// The rest implements heap.Interface.

func (t timers) Len() int           { return len(t) }
func (t timers) Less(i, j int) bool { return t[i].due < t[j].due }

func (t timers) Swap(i, j int) {
	t[i], t[j] = t[j], t[i]
	t[i].index, t[j].index = i, j
}

func (t *timers) Push(x any) {
	c := x.(*conn)
	c.index = len(*t)
	*t = append(*t, c)
}

func (t *timers) Pop() any {
	last := len(*t) - 1
	c := (*t)[last]
	(*t)[last], *t = nil, (*t)[:last]
	return c
}
