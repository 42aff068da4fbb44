package stream

// Buffered is the bytes in all windows.
func Buffered() int64 { return buffered.Load() }
