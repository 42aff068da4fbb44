//go:build provider

package provider

import (
	"slices"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
)

// A PollSet tells which of its completion queues and counters have news.
type PollSet struct {
	domain  *Domain
	members []*member
	next    int // where Poll starts, so that a short contexts starves no member
}

type member struct {
	object  Object
	context uintptr
	hasNews func() bool
}

func NewPollSet(d *Domain) *PollSet {
	d.users.Add(1)
	return &PollSet{domain: d}
}

func (s *PollSet) index(o Object) int {
	return slices.IndexFunc(s.members, func(m *member) bool { return m.object == o })
}

func (s *PollSet) Add(o Object, context uintptr) error {
	s.domain.mu.Lock()
	defer s.domain.mu.Unlock()
	m := &member{object: o, context: context}
	var domain *Domain
	switch o := o.(type) {
	case *CompletionQueue:
		domain, m.hasNews = o.domain, o.poll
	case *Counter:
		var reported counts
		domain, m.hasNews = o.domain, func() bool {
			o.poll()
			before := reported
			reported = o.changes
			return reported != before
		}
	}
	if domain != s.domain || s.index(o) >= 0 {
		return fi.Errorf(fi.ErrInvalid, "a poll set takes its domain's completion queues and counters, each once")
	}
	s.members = append(s.members, m)
	return nil
}

func (s *PollSet) Remove(o Object) error {
	s.domain.mu.Lock()
	defer s.domain.mu.Unlock()
	i := s.index(o)
	if i < 0 {
		return fi.ErrNoEntry
	}
	s.members = slices.Delete(s.members, i, i+1)
	return nil
}

// Poll fills contexts with those of the members that have news, and returns their number.
func (s *PollSet) Poll(contexts []uintptr) (n int) {
	s.domain.mu.Lock()
	defer s.domain.mu.Unlock()
	for left := len(s.members); left > 0 && n < len(contexts); left-- {
		s.next %= len(s.members)
		if m := s.members[s.next]; m.hasNews() {
			contexts[n] = m.context
			n++
		}
		s.next++
	}
	return n
}

func (s *PollSet) Close() error {
	s.domain.users.Add(-1)
	return nil
}
