package container

import (
	"math/rand/v2"
	"slices"
	"testing"
)

type item struct {
	key  Key
	rank int
	link Link[item]
}

func TestIndexAgreesWithAMapOfSortedSlices(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var index Index[item]
	model := map[Key][]*item{}
	for range 20_000 {
		key := Key{Group: random.Uint64N(3), Value: random.Uint64N(200), Mask: random.Uint64N(2)}
		items := model[key]
		if len(items) > 0 && random.IntN(2) == 0 {
			at := random.IntN(len(items))
			items[at].link.Remove()
			items = slices.Delete(items, at, at+1)
		} else {
			it := &item{key: key, rank: random.IntN(10)}
			index.At(key).Insert(&it.link, it, func(a, b *item) bool { return a.rank < b.rank })
			items = append(items, it)
			slices.SortStableFunc(items, func(a, b *item) int { return a.rank - b.rank })
		}
		model[key] = items
		var got []*item
		for it := index.First(key); it != nil; it = it.link.Next() {
			got = append(got, it)
		}
		if !slices.Equal(got, items) {
			t.Fatalf("under %v are %v, want %v", key, got, items)
		}
	}
}

// Constant cost, as a count: however the keys are spaced, no slot holds many.
func TestRegularKeysSpreadAndAreFreed(t *testing.T) {
	for _, shift := range []int{0, 1, 4, 16, 32, 49} {
		var index Index[item]
		items := make([]item, 10_000)
		for i := range items {
			key := Key{Value: uint64(i) << shift}
			if shift == 0 {
				key = Key{Group: uint64(i / 100), Value: uint64(i % 100)}
			}
			index.At(key).Push(&items[i].link, &items[i])
		}
		for _, b := range index.slots {
			for depth := 0; b != nil; b = b.next {
				if depth++; depth > 10 {
					t.Fatalf("keys shifted by %d crowd one slot", shift)
				}
			}
		}
		for i := range items {
			items[i].link.Remove()
		}
		if index.used != 0 || index.slots != nil || index.spares > keptBuckets {
			t.Fatalf("an emptied index keeps %d slots and %d buckets", len(index.slots), index.spares)
		}
	}
}
