package container

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestQueueAgreesWithASlice(t *testing.T) {
	dice := rand.New(rand.NewPCG(1, 1))
	var q Queue[int]
	var model []int
	for i := range 10000 {
		if len(model) == 0 || dice.IntN(100) < 60-i/500 {
			q.Push(i)
			model = append(model, i)
		} else if into := make([]int, dice.IntN(40)); len(into) < 5 {
			if n := q.Drain(into); n != min(len(into), len(model)) || !slices.Equal(into[:n], model[:n]) {
				t.Fatalf("drained %v from %v", into[:n], model)
			}
			model = model[min(len(into), len(model)):]
		} else if got := q.Pop(); got != model[0] {
			t.Fatalf("popped %d, want %d", got, model[0])
		} else {
			model = model[1:]
		}
		q.Trim()
		if at := dice.IntN(len(model) + 1); q.Len() != len(model) || at < len(model) && *q.At(at) != model[at] {
			t.Fatalf("step %d: the queue differs from %v", i, model)
		}
	}
}
