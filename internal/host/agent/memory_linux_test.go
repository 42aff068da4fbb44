package agent

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// mapperRole maps a chunk for each size that it reads, and keeps only the mapping.
func mapperRole([]string) error {
	iface, err := net.InterfaceByName(lab.Interface)
	if err != nil {
		return err
	}
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		size, _ := strconv.Atoi(in.Text())
		fd, err := NewChunk(iface.Index, size)
		if err == nil {
			_, err = unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
			_ = unix.Close(fd)
		}
		fmt.Println(err)
	}
	return nil
}

func TestAChunkIsChargedForAsLongAsItIsMapped(t *testing.T) {
	const mib = 1 << 20
	s := newSite(t, lab.LinkOptions{})
	s.start(Config{XDPGroup: strconv.Itoa(group), Quota: 7 * mib})
	mapper := func(opt lab.StartOptions) *labtest.Child { return labtest.Spawn(t, s.host.Namespace, opt, "mapper") }
	answer := func(c *labtest.Child, size int) string {
		c.WriteLine(strconv.Itoa(size))
		return c.ReadLine()
	}
	first, second := mapper(as(alice, group)), mapper(as(alice, group))
	for i, c := range []struct {
		mapper *labtest.Child
		size   int
		want   string
	}{
		{first, 3 * mib, "<nil>"},
		{second, mib, "would pass the quota"},
		{second, 1<<31 - 1, "would pass the quota"},
		{second, -mib, "cannot have"},
		{second, 100, "cannot have"},
		{mapper(as(bob, group)), mib, "<nil>"},
		{mapper(as(bob)), mib, "does not serve user"},
	} {
		if got := answer(c.mapper, c.size); !strings.Contains(got, c.want) {
			t.Errorf("request %d: %s, want %s", i, got, c.want)
		}
	}
	s.client(as(alice, group), "denied: user 61001 has locked 3 MiB", "7640", "0")
	first.Kill()
	s.eventually("the dead client's chunk is forgotten", func() bool { return answer(second, 3*mib) == "<nil>" })
}

func TestOnlyALeasesHolderSharesAndOnlyChunks(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	index := s.start(Config{}).Status().Ifindex
	leased, other := s.bind("[::]:7640"), s.bind("[::]:7641")
	s.claim(Request{Socket: leased})
	chunk, err := inHost(s, func() (int, error) { return NewChunk(index, bpf.ChunkUnit) })
	must(t, err)
	defer unix.Close(chunk)
	share := func(socket, i, fd int) error { return s.host.Do(func() error { return Share(index, socket, i, fd) }) }
	wantError(t, share(other, 0, chunk), ErrDenied, "no lease")
	if share(leased, 0, other) == nil || share(leased, -1, chunk) == nil || share(leased, bpf.MaxChunks, chunk) == nil {
		t.Error("a socket passes for a chunk, or an index is out of range")
	}
	must(t, share(leased, 0, chunk))
	wantError(t, share(leased, 0, chunk), ErrBusy, "already")
}
