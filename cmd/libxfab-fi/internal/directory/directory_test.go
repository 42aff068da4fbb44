//go:build provider

package directory

import (
	"bytes"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

func TestOnlyTheKeysHolderLearnsARegion(t *testing.T) {
	ep, err := fabric.Open(fabric.Config{Backend: "udp", Listen: "127.0.0.1:0"})
	labtest.Must(t, err)
	defer ep.Close()
	r := &Region{Key: 0x0123456789abcdef, Base: 4096, Buf: make([]byte, 8), Access: rma.Read}
	dir, err := New(ep, map[uint64]*Region{r.Key: r})
	labtest.Must(t, err)

	found, err := Lookup(ep.Self(), dir.Key(), r.Key)
	if key := dir.listed[r].region.Key(); err != nil || found != (Entry{Base: r.Base, Key: key, Words: key}) {
		t.Fatalf("the holder found %+v, %v", found, err)
	}
	secret, _ := found.Key.MarshalBinary()
	if bytes.Contains(dir.table.Bytes(), secret) {
		t.Error("any peer can read the region's key from the table")
	}
	dir.Remove(r)
	if found, err := Lookup(ep.Self(), dir.Key(), r.Key); err == nil {
		t.Errorf("a closed region was found: %+v", found)
	}
}
