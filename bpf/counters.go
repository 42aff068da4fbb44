package bpf

// Counters says what became of the frames that the program saw. Each frame is
// in one count, and all but the Redirected, Ring and Answered went on to the kernel.
type Counters struct {
	// Redirected packets went to an AF_XDP socket.
	Redirected uint64 `json:"redirected"`
	// Ring packets were copied to their endpoint's ring, and RingFull ones found no room there.
	Ring     uint64 `json:"ring"`
	RingFull uint64 `json:"ring_full"`
	// Answered packets were reads and atomics that the program served by itself.
	Answered uint64 `json:"answered"`
	// Foreign frames are not xfab's, or are fragments, tagged or cut short.
	Foreign uint64 `json:"foreign"`
	// KernelLane packets are handshakes, or were marked for the kernel by their sender.
	KernelLane uint64 `json:"kernel_lane"`
	// OtherHost packets name a leased session, but another address or MAC than its own.
	OtherHost uint64 `json:"other_host"`
	// Unclaimed packets arrived on a queue that their port's owner does not hold, and it has no ring.
	Unclaimed uint64 `json:"unclaimed"`
	// Unleased packets are of no session whose lease runs, or came another way than it says.
	Unleased uint64 `json:"unleased"`
	// TooLong packets did not fit the socket's buffers, or a ring's records.
	TooLong uint64 `json:"too_long"`
}
