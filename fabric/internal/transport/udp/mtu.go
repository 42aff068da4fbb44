package udp

import (
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// Sizes here are of UDP payloads.
const (
	// basePacket fits IPv6's least MTU, and floorPacket IPv4's.
	basePacket  = 1280 - 48
	floorPacket = 576 - 28
	// maxPacket keeps four packets to a GSO batch on loopback.
	maxPacket = 16000

	// probeTries is how many losses refute a size.
	probeTries = 3
	// blackHoleRounds is how many rounds of loss, with nothing as large
	// arriving, show that the path has shrunk.
	blackHoleRounds = 4
	// searchAgain is the wait before refuted sizes are tried anew, since paths grow too.
	searchAgain = 10 * time.Second
)

// mtuSearch finds the largest packet that a path delivers, by padded probes
// (RFC 8899). It needs no ICMP.
type mtuSearch struct {
	// size is in use. ceiling is the least size refuted, or zero, and refutedAt dates it.
	size, ceiling int
	refutedAt     mono.Time
	// probing is the size of the probe that left at probedAt, or zero, and failures
	// counts those lost of that size.
	probing, failures int
	probedAt          mono.Time

	// lostSize is the least size lost in each of lostRounds rounds, the last at lostAt.
	lostSize, lostRounds int
	lostAt               mono.Time
}

// nextProbe returns the size to probe with now, or zero. local is the device's limit.
func (m *mtuSearch) nextProbe(now mono.Time, local int) int {
	if now.Sub(m.refutedAt) > searchAgain {
		m.ceiling = 0
	}
	switch {
	case m.probing != 0 || local <= m.size:
		return 0
	case m.ceiling == 0 || local < m.ceiling:
		m.probing = local
	case m.ceiling-m.size > 1:
		m.probing = (m.size + m.ceiling) / 2
	}
	m.probedAt = now
	return m.probing
}

func (m *mtuSearch) probeArrived() {
	m.arrived(m.probing)
	m.size, m.probing, m.failures = max(m.size, m.probing), 0, 0
}

// overtaken takes the answer to a keepalive that left at sent.
func (m *mtuSearch) overtaken(now, sent mono.Time) {
	if m.probing == 0 || sent < m.probedAt {
		return
	}
	if m.failures++; m.failures == probeTries {
		m.ceiling, m.failures, m.refutedAt = m.probing, 0, now
	}
	m.probing = 0
}

func (m *mtuSearch) arrived(size int) {
	if size >= m.lostSize {
		m.lostRounds = 0
	}
}

// dataLost takes the size of a lost packet, and when it was sent. It reports
// whether the size had to shrink.
func (m *mtuSearch) dataLost(now mono.Time, size int, sentAt mono.Time) (shrunk bool) {
	if size <= floorPacket || size > max(m.size, floorPacket+1) || sentAt < m.lostAt {
		return false
	}
	if m.lostRounds == 0 || size < m.lostSize {
		m.lostSize = size
	}
	m.lostAt = now
	if m.lostRounds++; m.lostRounds < blackHoleRounds {
		return false
	}
	m.size, m.ceiling, m.lostRounds = basePacket, 0, 0
	if m.lostSize <= basePacket {
		m.size = floorPacket
	}
	return true
}
