package region

import (
	"math/big"
	"math/rand/v2"
	"testing"
)

// The table agrees with a model that counts in integers that cannot overflow.
func TestResolveAgreesWithAModel(t *testing.T) {
	random, table := rand.New(rand.NewPCG(1, 2)), NewTable([32]byte{1})
	var made []*Region
	open := map[*Region]bool{}
	number := func() uint64 {
		return []uint64{0, 0, 0, 1 << 63, ^uint64(0) - 40}[random.IntN(5)] + random.Uint64N(41)
	}
	seen := map[Verdict]int{}
	for range 50_000 {
		if len(open) < 20 {
			r := &Region{Bytes: make([]byte, random.IntN(64)), Access: Access(random.IntN(8))}
			table.Add(r)
			made, open[r] = append(made, r), true
		}
		r := made[len(made)-1-random.IntN(min(len(made), 30))]
		if random.IntN(20) == 0 {
			table.Remove(r)
			delete(open, r)
		}
		ref, off, n, need := r.Ref, number(), number(), Access(1<<random.IntN(3))
		switch random.IntN(10) {
		case 0:
			ref.Token[random.IntN(16)] ^= 1 << random.IntN(8)
		case 1:
			ref.ID ^= 1 << random.IntN(32)
		}
		end := new(big.Int).Add(new(big.Int).SetUint64(off), new(big.Int).SetUint64(n))
		want := OK
		switch {
		case !open[r] || ref != r.Ref:
			want = BadKey
		case r.Access&need == 0:
			want = Denied
		case end.Cmp(big.NewInt(int64(len(r.Bytes)))) > 0:
			want = OutOfRange
		case need == Atomic && off%8 != 0:
			want = Misaligned
		}
		r.Reached = false
		mem, got := table.Resolve(&ref, off, n, need)
		if got != want || r.Reached != (want != BadKey) || table.Len() != len(open) {
			t.Fatalf("%d bytes at %d with right %d of %+v: verdict %d, want %d", n, off, need, r, got, want)
		}
		if want != OK && mem != nil || want == OK && (cap(mem) != int(n) || n > 0 && &mem[0] != &r.Bytes[off]) {
			t.Fatalf("%d bytes at %d resolve to other memory", n, off)
		}
		seen[want]++
	}
	if len(seen) != int(Misaligned)+1 {
		t.Fatalf("the verdicts seen are %v", seen)
	}
}

func TestAtomicsAreLittleEndian(t *testing.T) {
	word := make([]byte, 16)[:WordSize]
	word[0] = 0xff
	if old := FetchAdd(word, 2); old != 0xff || word[0] != 1 || word[1] != 1 {
		t.Fatalf("FetchAdd found %#x and left %x", old, word)
	}
	if old := CompareSwap(word, 7, 9); old != 0x101 || word[0] != 1 {
		t.Fatalf("a CompareSwap that should fail found %#x and left %x", old, word)
	}
	if old := CompareSwap(word, 0x101, 9<<56); old != 0x101 || word[7] != 9 || word[0] != 0 {
		t.Fatalf("CompareSwap found %#x and left %x", old, word)
	}
}
