package fabric

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

const (
	// maxLogQueue bounds the records that wait for the user's handler.
	maxLogQueue = 1024
	// logFlushTimeout is how long Close waits for that handler.
	logFlushTimeout = time.Second
)

// logQueue runs the user's handler on a goroutine of its own, and so never under
// the endpoint's lock.
type logQueue struct {
	mu      sync.Mutex
	records []queuedRecord
	dropped int
	// drained is closed when the goroutine ends. It is nil while there is none.
	drained chan struct{}
}

type queuedRecord struct {
	handler func() slog.Handler
	record  slog.Record
}

// logger returns a logger that passes its records on to user, which may be nil.
func (q *logQueue) logger(user *slog.Logger) *slog.Logger {
	if user == nil {
		return slog.New(slog.DiscardHandler)
	}
	return slog.New(queuedHandler{q, user.Handler})
}

// queuedHandler is a slog.Handler that makes even the user's own only when it is needed.
type queuedHandler struct {
	queue *logQueue
	user  func() slog.Handler
}

func (h queuedHandler) Enabled(context.Context, slog.Level) bool { return true }

func (h queuedHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return queuedHandler{h.queue, func() slog.Handler { return h.user().WithAttrs(attrs) }}
}

func (h queuedHandler) WithGroup(name string) slog.Handler {
	return queuedHandler{h.queue, func() slog.Handler { return h.user().WithGroup(name) }}
}

func (h queuedHandler) Handle(_ context.Context, r slog.Record) error {
	q := h.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.records) == maxLogQueue {
		q.dropped++
		return nil
	}
	if q.records = append(q.records, queuedRecord{h.user, r.Clone()}); q.drained == nil {
		q.drained = make(chan struct{})
		go q.drain()
	}
	return nil
}

func (q *logQueue) drain() {
	ctx := context.Background()
	for records, dropped := q.take(); len(records) > 0; records, dropped = q.take() {
		for _, r := range records {
			if h := r.handler(); h.Enabled(ctx, r.record.Level) {
				_ = h.Handle(ctx, r.record) // as slog.Logger does
			}
		}
		if dropped > 0 {
			slog.New(records[0].handler()).Warn("xfab: the logger is too slow, and records were dropped", "count", dropped)
		}
	}
}

// take empties the queue. If it was empty, the goroutine must end.
func (q *logQueue) take() (records []queuedRecord, dropped int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	records, dropped, q.records, q.dropped = q.records, q.dropped, nil, 0
	if len(records) == 0 {
		close(q.drained)
		q.drained = nil
	}
	return records, dropped
}

// flush gives the handler a while to take what waits.
func (q *logQueue) flush() {
	q.mu.Lock()
	drained := q.drained
	q.mu.Unlock()
	if drained != nil {
		select {
		case <-drained:
		case <-time.After(logFlushTimeout):
		}
	}
}
