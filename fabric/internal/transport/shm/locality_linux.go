package shm

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// locality is where an endpoint is, and what it wants. It only says whether a move
// is worth trying, and proves nothing.
type locality struct {
	// boot stands for the running kernel, and is zero if that is unknown.
	boot, namespace uint64
	wishes          wishes
}

type wishes uint8

const (
	declines wishes = 1 << iota
	insists
	hasDirectory
)

var le = binary.LittleEndian

// locate describes the calling thread.
func locate(w wishes) locality {
	var namespace unix.Stat_t
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil || unix.Stat("/proc/thread-self/ns/net", &namespace) != nil {
		return locality{wishes: w}
	}
	sum := sha256.Sum256(append(id, "xfab"...))
	return locality{le.Uint64(sum[:]), namespace.Ino, w}
}

func (l locality) encode() transport.Locality {
	return transport.Locality(append(le.AppendUint64(le.AppendUint64(nil, l.boot), l.namespace), byte(l.wishes)))
}

func decodeLocality(b transport.Locality) locality {
	return locality{le.Uint64(b[:]), le.Uint64(b[8:]), wishes(b[16])}
}

// obstacleTo returns what keeps l from trying a move with peer. Both find one, or neither.
func (l locality) obstacleTo(peer locality) obstacle {
	switch {
	case l.boot == 0 || peer.boot == 0:
		return obstacle{reason: hostUnknown, theirs: l.boot != 0}
	case l.boot != peer.boot:
		return obstacle{reason: otherHost}
	case l.namespace != peer.namespace && (l.wishes|peer.wishes)&hasDirectory == 0:
		return obstacle{reason: otherNamespace}
	case (l.wishes|peer.wishes)&declines != 0:
		return obstacle{reason: declined, theirs: l.wishes&declines == 0}
	case l.namespace != peer.namespace && l.wishes&peer.wishes&hasDirectory == 0:
		return obstacle{reason: noDirectory, theirs: l.wishes&hasDirectory != 0}
	}
	return obstacle{}
}

// reason is why a peer stays on the network. The values are on the wire.
type reason uint8

const (
	noReason reason = iota
	otherHost
	otherNamespace
	hostUnknown
	declined
	noDirectory
	tooManyNeighbours
	fewDescriptors
	cannotBind
	cannotReach
	cannotMap
)

// obstacle is a reason, the side that has it, and the system's error if there was one.
type obstacle struct {
	reason reason
	theirs bool
	errno  syscall.Errno
}

var reasonTexts = [...]string{
	hostUnknown:       "cannot tell its host without /proc",
	declined:          `declines it, by its back end or the option "shm"`,
	noDirectory:       "has no XFAB_SHM_DIR, and the two are in different network namespaces",
	tooManyNeighbours: "has all the neighbours that its Config.Budget allows",
	fewDescriptors:    "is short of descriptors (ulimit -n)",
	cannotBind:        "cannot make a Unix socket, for which any XFAB_SHM_DIR must be writable and have a short path",
	cannotReach:       "cannot reach the other's Unix socket, for which any XFAB_SHM_DIR must be the same directory",
	cannotMap:         "cannot make or map a sealed memfd",
}

func (o obstacle) String() string {
	side, text := "this side", "has a reason newer than this version of xfab"
	if o.theirs {
		side = "the peer"
	}
	switch {
	case o.reason == otherHost:
		return "the peer is on another host"
	case o.reason == otherNamespace:
		return "the peer is in another network namespace of this host, and neither side has an XFAB_SHM_DIR"
	case int(o.reason) < len(reasonTexts):
		text = reasonTexts[o.reason]
	}
	if o.errno != 0 {
		return fmt.Sprintf("%s %s (%v)", side, text, o.errno)
	}
	return side + " " + text
}
