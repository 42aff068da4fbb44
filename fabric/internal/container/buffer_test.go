package container

import "testing"

func TestSizeClassesWasteAtMostAnEighth(t *testing.T) {
	sizes := map[int]int{}
	for n := range MaxBuffer + 1 {
		class, size := sizeClass(n)
		if known, seen := sizes[class]; size < n || size > max(64, n+n/8) || class >= len(pools) || seen && known != size {
			t.Fatalf("%d bytes get class %d of %d bytes", n, class, size)
		}
		sizes[class] = size
	}
}

func TestAReusedBufferIsEmptyAndLargeEnough(t *testing.T) {
	for n := MaxBuffer; n >= 0; n -= 64 {
		for _, size := range []int{max(n-63, 0), n} {
			b := NewBuffer(size)
			if len(b.Bytes) != 0 || cap(b.Bytes) < size || cap(b.Bytes) > max(64, size+size/8) {
				t.Fatalf("for %d bytes, the length is %d and the capacity %d", size, len(b.Bytes), cap(b.Bytes))
			}
			b.Bytes = b.Bytes[:size]
			b.Free()
		}
	}
}
