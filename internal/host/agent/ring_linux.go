package agent

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/cilium/ebpf/btf"

	"github.com/xfab-io/xfab/bpf"
)

// ringIndex is no chunk's.
const ringIndex = -1

// ringsAreSafe is whether the kernel has the fix for CVE-2024-41009, without which a ring's
// reader can corrupt kernel memory. Releases before 6.10 show a backport by the field that it adds.
var ringsAreSafe = sync.OnceValue(func() bool {
	if KernelAtLeast(6, 10) {
		return true
	}
	var ring *btf.Struct
	spec, err := btf.LoadKernelSpec()
	return err == nil && spec.TypeByName("bpf_ringbuf", &ring) == nil &&
		slices.ContainsFunc(ring.Members, func(m btf.Member) bool { return m.Name == "pending_pos" })
})

// grantRing steers the lease's packets to a new ring, as near to the size wanted
// as the quota allows. Its descriptor is the lease's.
func (a *Agent) grantRing(l *lease, wanted int) (fd int, err error) {
	uid, size := l.conn.Peer.Uid, bpf.MaxRing
	if !trusted(uid) && !ringsAreSafe() {
		return -1, refuse(ErrUnsupported, "Linux %s does not show the fix for CVE-2024-41009, so rings are only for root: install 6.10, or an updated kernel with BTF", KernelRelease())
	}
	for size > max(wanted, bpf.MinRing) {
		size /= 2
	}
	for ; ; size /= 2 {
		if fd, err = a.lockMemory(charge{uid: uid, size: size}, bpf.NewRing); !errors.Is(err, ErrDenied) || size == bpf.MinRing {
			break
		}
	}
	if err != nil {
		return -1, err
	}
	l.sharing.mu.Lock()
	l.sharing.chunks[ringIndex] = fd
	l.sharing.mu.Unlock()
	if err := a.program.AddRing(l.owner, fd); err != nil {
		return -1, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.leases[l] {
		return -1, fmt.Errorf("%s changed during the claim: try again", a.device.Name)
	}
	l.ring = size
	return fd, a.program.SteerToRing(l.binding, l.owner)
}

// rings describes those in use. The caller holds mu.
func (a *Agent) rings() []RingOwner {
	all := []RingOwner{}
	for l := range a.leases {
		if peer := l.conn.Peer; l.ring > 0 {
			all = append(all, RingOwner{
				PID: int(peer.Pid), UID: int(peer.Uid), Addr: l.binding.Addr.String(), Locked: l.ring, Overflows: a.program.RingOverflows(l.binding),
			})
		}
	}
	slices.SortFunc(all, func(a, b RingOwner) int { return cmp.Or(cmp.Compare(a.PID, b.PID), cmp.Compare(a.Addr, b.Addr)) })
	return all
}
