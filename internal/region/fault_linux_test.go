package region

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestGuardPassesOtherPanicsOn(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Error("a nil pointer passed for a fault")
		}
	}()
	Guard(func() { load(nil) })
}

func TestServesLeavesAHugeMappingAlone(t *testing.T) {
	mem, err := unix.Mmap(-1, 0, 1<<30, readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(mem) }()
	mem[1] = 7
	if !Serves(mem[1:], Read|Write) || mem[1] != 7 {
		t.Fatal("the memory was refused or changed")
	}
	var before, after unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &before)
	Serves(mem[4<<20:len(mem)-4<<20], Read|Write)
	if _ = unix.Getrusage(unix.RUSAGE_SELF, &after); after.Maxrss-before.Maxrss > 64<<10 {
		t.Errorf("%d KiB became resident", after.Maxrss-before.Maxrss)
	}
}

func BenchmarkCopy(b *testing.B) {
	dst, src := make([]byte, 8), make([]byte, 8)
	b.ReportAllocs()
	for b.Loop() {
		Copy(dst, src)
	}
}
