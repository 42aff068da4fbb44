package multiproc

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
)

// noteMark sets a note apart from whatever else a side prints.
const noteMark = "\x01note "

// A note is a line between a side and the supervisor. It is either a named value,
// which every side gets, or a request, which is answered by a note of its Name.
type note struct {
	Name    string
	Value   json.RawMessage `json:",omitempty"`
	Request *request        `json:",omitempty"`
}

// Notes holds what has been said in a test, by name.
type Notes struct {
	slots sync.Map // name → *slot
}

type slot struct {
	once  sync.Once
	said  chan struct{}
	value json.RawMessage
}

func (n *Notes) slot(name string) *slot {
	s, _ := n.slots.LoadOrStore(name, &slot{said: make(chan struct{})})
	return s.(*slot)
}

// put keeps the first value of each name.
func (n *Notes) put(name string, value json.RawMessage) {
	s := n.slot(name)
	s.once.Do(func() {
		s.value = value
		close(s.said)
	})
}

func (n *Notes) has(name string) bool { return isClosed(n.slot(name).said) }

// Get waits until name has been said, and decodes its value if into is not nil.
func (n *Notes) Get(ctx context.Context, name string, into any) error {
	s := n.slot(name)
	select {
	case <-s.said:
	case <-ctx.Done():
		return fmt.Errorf("waiting to hear %q: %w", name, context.Cause(ctx))
	}
	if into == nil {
		return nil
	}
	return json.Unmarshal(s.value, into)
}

// Name makes the name of one of several like notes, such as "key 2".
func Name(what string, number int) string { return fmt.Sprint(what, " ", number) }

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
