package container

import (
	"math/rand/v2"
	"testing"

	"github.com/xfab-io/xfab/internal/mono"
)

func TestTimersAgreeWithAMap(t *testing.T) {
	var h Timers[int]
	var timers [20]Timer[int]
	random, model := rand.New(rand.NewPCG(1, 2)), map[int]mono.Time{}
	for step := range 5000 {
		switch i, action := random.IntN(len(timers)), random.IntN(4); {
		case action < 2:
			timers[i].Item, model[i] = i, mono.Time(random.IntN(50))
			h.Set(&timers[i], model[i])
		case action == 2 && h.Len() > 0:
			i = h.First().Item
			fallthrough
		default:
			h.Stop(&timers[i])
			delete(model, i)
		}
		due := mono.Never
		for i := range timers {
			want, runs := model[i]
			if !runs {
				want = mono.Never
			}
			if due = min(due, want); timers[i].At() != want {
				t.Fatalf("step %d: timer %d is due at %d, want %d", step, i, timers[i].At(), want)
			}
		}
		if h.Due() != due || h.Len() != len(model) || h.Len() > 0 && h.First().At() != due {
			t.Fatalf("step %d: %d timers are due from %d, want %d from %d", step, h.Len(), h.Due(), len(model), due)
		}
	}
}
