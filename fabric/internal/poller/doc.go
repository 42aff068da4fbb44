// Package poller blocks a goroutine until a descriptor is readable, a time
// comes, or another goroutine wakes it.
//
// A descriptor in Go's netpoller wakes a thread for every arrival, even while
// its owner is already spinning on it, and that doubles the latency. So the
// descriptors go in a private epoll, and only for the length of a sleep. The
// netpoller watches that epoll alone, so a sleeper holds no thread. Go's timers
// round an idle wait up to a millisecond, so a timerfd keeps the time.
//
// For a wait of moments, Block holds the thread and needs none of that.
package poller
