//go:build linux

package main

// The rows that move 64 MiB in scattered pieces, between hosts and on one.

import (
	"fmt"

	"github.com/xfab-io/xfab/bench"
)

var piecePaths = []struct {
	name, what string
	vary       variation
}{{"tcp", "between hosts", noAgent}, {"shm", "on one host", onOneHost}}

// pieceSizes has the share of one contiguous transfer's speed that each must reach.
var pieceSizes = []struct {
	size  int
	least float64
}{{32 << 10, 0.9}, {4 << 10, 0.6}}

func piecesName(path string, op bench.Op, size int) string {
	return fmt.Sprintf("pieces/%s-%s-%s", path, op, sizeName(size))
}

func piecesRows() (rows []row) {
	for _, path := range piecePaths {
		for _, op := range bulkOps {
			add := func(size, pieces int) {
				spec := stream(op, giant)
				spec.Pieces = pieces
				r := xfab(piecesName(path.name, op, size), "auto", spec, path.vary, lasting(giantDuration))
				r.notInSmoke = op != bench.Send || size != pieceSizes[0].size
				rows = append(rows, r)
			}
			add(giant, 0)
			for _, s := range pieceSizes {
				add(s.size, giant/s.size)
			}
		}
	}
	return rows
}

func piecesTargets() (targets []target) {
	for _, path := range piecePaths {
		for _, op := range bulkOps {
			for _, s := range pieceSizes {
				targets = append(targets, target{
					"pieces/" + path.name + "-" + sizeName(s.size),
					fmt.Sprintf("64 MiB %ss, the worst operation, in %s pieces ÷ in one, %s", op, bench.FormatSize(s.size), path.what),
					bandwidth.of(piecesName(path.name, op, s.size)), bandwidth.of(piecesName(path.name, op, giant)), atLeast(s.least),
				})
			}
		}
	}
	return targets
}
