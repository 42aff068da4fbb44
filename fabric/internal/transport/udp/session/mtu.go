package session

import (
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// Sizes here are of UDP payloads.
const (
	// basePacket fits IPv6's least MTU, and floorPacket IPv4's.
	basePacket  = 1280 - 48
	floorPacket = 576 - 28
	// maxPacket keeps four packets to a train on loopback.
	maxPacket = 16000

	// probeTries is how many losses refute a size.
	probeTries = 3
	// blackHoleRounds is how many rounds of loss, with nothing as large
	// arriving, show that the path has shrunk.
	blackHoleRounds = 4
	// searchAgain is the wait before refuted sizes are tried anew.
	searchAgain = 10 * time.Second
)

// mtuSearch finds the largest packet that a lane delivers, by padded probes
// (RFC 8899). It needs no ICMP.
type mtuSearch struct {
	// size is in use. ceiling is the least size refuted, or zero.
	size, ceiling int
	// probing is whether a probe is in flight, and failures counts those lost of its size.
	probing  bool
	failures int
	// unsettled is set when nextProbe may have something new to say.
	unsettled bool
	// refutedAt is when ceiling was last lowered.
	refutedAt mono.Time

	// lostSize is the least size lost in each of lostRounds rounds, the last at lostAt.
	lostSize, lostRounds int
	lostAt               mono.Time
}

func newMTUSearch() mtuSearch { return mtuSearch{size: basePacket, unsettled: true} }

// nextProbe returns the size to probe with, or zero. local is the device's limit.
func (m *mtuSearch) nextProbe(local int) int {
	switch {
	case m.probing || local <= m.size:
		return 0
	case m.ceiling == 0 || local < m.ceiling:
		return local
	case m.ceiling-m.size > 1:
		return (m.size + m.ceiling) / 2
	}
	return 0
}

// forgive lets an old search start again, since paths and interfaces grow too.
func (m *mtuSearch) forgive(now mono.Time) {
	m.unsettled = true
	if now.Sub(m.refutedAt) > searchAgain {
		m.ceiling = 0
	}
}

func (m *mtuSearch) acked(p *sentPacket) {
	if int(p.size) >= m.lostSize {
		m.lostRounds = 0
	}
	if p.probe {
		m.size, m.probing, m.failures, m.unsettled = max(m.size, int(p.size)), false, 0, true
	}
}

func (m *mtuSearch) probeLost(now mono.Time, size int) {
	m.probing, m.unsettled = false, true
	if m.failures++; m.failures == probeTries {
		m.ceiling, m.failures, m.refutedAt = size, 0, now
	}
}

// dataLost takes the largest of some packets that were lost together, and when
// the last of them was sent. It reports whether the size had to shrink.
func (m *mtuSearch) dataLost(now mono.Time, size int, sentAt mono.Time) (shrunk bool) {
	if size <= floorPacket || size > m.size || sentAt < m.lostAt {
		return false
	}
	if m.lostRounds == 0 || size < m.lostSize {
		m.lostSize = size
	}
	m.lostAt = now
	if m.lostRounds++; m.lostRounds < blackHoleRounds {
		return false
	}
	m.size, m.ceiling, m.lostRounds, m.unsettled = basePacket, 0, 0, true
	if m.lostSize <= basePacket {
		m.size = floorPacket
	}
	return true
}
