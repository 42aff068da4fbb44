package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

// A test is this conversation on controlTag, in JSON:
//
//	prepare  ->  reply with the key, or the TCP port and token
//	pass     ->  an empty message on passTag, the traffic, then a reply with the server's usage
//	pass     ->  the same again, this time measured
//	release  ->  reply
//
// The traffic of flow i has the tag flowTag+i. Each flow ends a pass with an
// empty message, which the server returns once it has all that came before.

// Greeting is the hello of both sides. Its number changes with the conversation.
const Greeting = "xfab bench 2"

const (
	controlTag = iota + 1
	passTag
	flowTag
)

const maxControl = 4096

type verb string

const (
	prepare verb = "prepare"
	runPass verb = "pass"
	release verb = "release"
)

type request struct {
	Verb verb   `json:"verb"`
	Spec Spec   `json:"spec,omitzero"`
	Seed uint64 `json:"seed,omitzero"`
}

type reply struct {
	Error string  `json:"error,omitzero"`
	Key   rma.Key `json:"key,omitzero"`
	// Port takes TCP connections that start with Token.
	Port  int    `json:"port,omitzero"`
	Token string `json:"ticket,omitzero"`
	Usage usage  `json:"usage,omitzero"`
}

func sendJSON(ctx context.Context, p *fabric.Peer, v any) error {
	text, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return p.Send(ctx, controlTag, text)
}

func receiveJSON(ctx context.Context, ep *fabric.Endpoint, p *fabric.Peer, v any) error {
	buf := make([]byte, maxControl)
	m, err := ep.Recv(ctx, fabric.Match{From: p, Tag: controlTag}, buf)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(buf[:m.Len], v); err != nil {
		return fmt.Errorf("%s does not speak %q: %w", p, Greeting, err)
	}
	return nil
}

// usage is what one side's whole process spent on a pass.
type usage struct {
	Allocs      uint64        `json:"allocs"`
	CPU         time.Duration `json:"cpu"`
	Wall        time.Duration `json:"wall"`
	Retransmits uint64        `json:"retransmits"`
}

// meter runs f and returns what the process spent meanwhile.
func meter(retransmits func() uint64, f func() error) (usage, error) {
	var before, after runtime.MemStats
	resent := retransmits()
	runtime.ReadMemStats(&before)
	start, cpu := time.Now(), CPUTime()
	err := f()
	u := usage{CPU: CPUTime() - cpu, Wall: time.Since(start)}
	runtime.ReadMemStats(&after)
	u.Allocs, u.Retransmits = after.Mallocs-before.Mallocs, retransmits()-resent
	return u, err
}

func (u usage) cpuPercent() float64 { return 100 * float64(u.CPU) / float64(max(u.Wall, 1)) }

// eachFlow runs f for n flows at once. The first failure stops the others, and is returned.
func eachFlow(ctx context.Context, n int, f func(ctx context.Context, flow int) error) error {
	if n == 1 {
		return f(ctx, 0)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() {
			if err := f(ctx, i); err != nil {
				cancel(err)
			}
		})
	}
	wg.Wait()
	return context.Cause(ctx)
}

// A flow is what one goroutine's traffic has in common on both sides.
type flow struct {
	spec Spec
	ep   *fabric.Endpoint
	peer *fabric.Peer
	tag  uint64
	data *pattern
	// order is that of an operation's pieces.
	order []int
	// seq numbers the flow's operations, through all passes.
	seq uint64
}

func newFlow(ep *fabric.Endpoint, peer *fabric.Peer, spec Spec, seed uint64, index int) flow {
	return flow{spec: spec, ep: ep, peer: peer, tag: flowTag + uint64(index), data: &pattern{seed: seed + uint64(index)<<48}, order: shuffled(spec.Pieces)}
}

func (l *flow) match() fabric.Match { return fabric.Match{From: l.peer, Tag: l.tag} }

// position is where operation seq's bytes start in the pattern.
func (l *flow) position(seq uint64) uint64 { return seq * uint64(l.spec.Size) }

// slot returns the i'th operation-sized part of buf.
func (l *flow) slot(buf []byte, i int) []byte { return buf[i*l.spec.Size:][:l.spec.Size] }

var errOutOfStep = errors.New("the other side is out of step; run the same version of xfab on both")

// touch makes the kernel back buf with memory, so that no pass pays for it, and
// so that sending does not read one shared page of zeros. It asks for huge pages, as ucx_perftest does.
func touch(buf []byte) []byte {
	if len(buf) >= 2<<20 {
		preferHugePages(buf)
	}
	for i := 0; i < len(buf); i += 4096 {
		buf[i] = 0xff
	}
	return buf
}
