package fabric

import (
	"errors"
	"runtime"
	"strconv"
	"strings"
	"testing"
)

// fullQueue returns a queue of receives that never end.
func fullQueue(t *testing.T) *Queue {
	e := open(t, Config{})
	q := e.NewQueue()
	for range maxQueued {
		q.Post(Op{Kind: OpRecv})
	}
	return q
}

// postRefused posts n operations, and checks what the queue keeps of them.
func postRefused(t *testing.T, q *Queue, n int, id func(i uint64) uint64) {
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	before := heap()
	for i := range uint64(n) {
		q.Post(Op{Kind: OpRecv, ID: id(i)})
	}
	if grown := heap() - before; grown > 8<<20 {
		t.Errorf("%d refused posts hold %d MiB", n, grown>>20)
	}
}

// takeRefused takes completions until there are none, or an error comes.
func takeRefused(t *testing.T, q *Queue, id func(i uint64) uint64) (taken int, err error) {
	for into := make([]Completion, 1000); ; {
		n, err := q.Poll(into)
		if n == 0 {
			return taken, err
		}
		for _, c := range into[:n] {
			if c.ID != id(uint64(taken)) || c.Kind != OpRecv || !errors.Is(c.Err, ErrLimit) {
				t.Fatalf("completion %d is %+v", taken, c)
			}
			taken++
		}
	}
}

func TestFullQueueAnswersEveryPostInBoundedMemory(t *testing.T) {
	const posts = 300_000
	q := fullQueue(t)
	for _, id := range []func(uint64) uint64{func(uint64) uint64 { return 7 }, func(i uint64) uint64 { return 5 - 3*i }} {
		postRefused(t, q, posts, id)
		if taken, err := takeRefused(t, q, id); taken != posts || err != nil {
			t.Fatalf("took %d of %d completions, then %v", taken, posts, err)
		}
	}
}

func TestOverrunQueueSaysHowManyCompletionsAreMissing(t *testing.T) {
	const posts = 300_000
	q := fullQueue(t)
	square := func(i uint64) uint64 { return i * i }
	postRefused(t, q, posts, square)
	taken, err := takeRefused(t, q, square)
	if taken < maxQueued || !errors.Is(err, ErrLimit) || !strings.Contains(err.Error(), " "+strconv.Itoa(posts-taken)+" ") {
		t.Fatalf("took %d of %d completions, then %v", taken, posts, err)
	}
	q.Post(Op{Kind: OpRecv})
	if taken, err := takeRefused(t, q, square); taken != 1 || err != nil {
		t.Fatalf("afterwards took %d completions, then %v", taken, err)
	}
}
