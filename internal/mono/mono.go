// Package mono is the monotonic time that the state machines take as an
// argument, so that a simulator can supply its own.
package mono

import (
	"math"
	"time"
)

// Time counts nanoseconds from an arbitrary origin. A clock never returns
// zero, which therefore can mean "not yet".
type Time int64

// Never is later than every deadline.
const Never Time = math.MaxInt64

var origin = time.Now().Add(-time.Hour)

// Now reads the monotonic clock alone, at half the cost of time.Now.
func Now() Time { return Time(time.Since(origin)) }

// Add returns t+d.
func (t Time) Add(d time.Duration) Time { return t + Time(d) }

// Sub returns t-u.
func (t Time) Sub(u Time) time.Duration { return time.Duration(t - u) }
