package rma_test

import (
	"context"
	"fmt"
	"log"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

// The owner of a region sends its key as bytes, and whoever parses them has its rights.
func ExampleParseKey() {
	ep, err := fabric.Open(fabric.Config{Listen: "127.0.0.1:0"})
	if err != nil {
		log.Fatal(err)
	}
	region, err := ep.Alloc(8, rma.Read|rma.Atomic)
	if err != nil {
		log.Fatal(err)
	}
	message := region.Key().Bytes()

	key, err := rma.ParseKey(message)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(key.Len(), key.Access())
	for range 2 {
		fmt.Println(ep.Self().FetchAdd(context.Background(), key, 0, 5))
	}
	ep.Close()
	// Output:
	// 8 read|atomic
	// 0 <nil>
	// 5 <nil>
}
