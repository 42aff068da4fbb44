package lab

import (
	"os"
	"strconv"
	"strings"
)

// UDPCounters counts what the kernel's own UDP has handled, over IPv4 and IPv6.
// A GSO batch counts once or once a segment, by the kernel's version.
type UDPCounters struct {
	In, Out  uint64 // datagrams read from sockets, and sent
	NoPorts  uint64 // datagrams for a closed port
	InErrors uint64 // datagrams dropped for a bad checksum or a full socket
}

// UDPCounters reads the namespace's counters.
func (n *Namespace) UDPCounters() (UDPCounters, error) {
	var v4, v6 []byte
	err := n.Do(func() (err error) {
		if v4, err = os.ReadFile("/proc/thread-self/net/snmp"); err != nil {
			return err
		}
		v6, err = os.ReadFile("/proc/thread-self/net/snmp6")
		return err
	})
	if err != nil {
		return UDPCounters{}, n.wrap("read the UDP counters", err)
	}

	sums := map[string]uint64{}
	add := func(name, value string) {
		v, _ := strconv.ParseUint(value, 10, 64) // the kernel writes only digits
		sums[name] += v
	}
	var names []string // IPv4 has a line of names, then a line of values
	for line := range strings.Lines(string(v4)) {
		if rest, ok := strings.CutPrefix(line, "Udp:"); ok && names == nil {
			names = strings.Fields(rest)
		} else if ok {
			for i, value := range strings.Fields(rest) {
				add(names[i], value)
			}
		}
	}
	for line := range strings.Lines(string(v6)) {
		if rest, ok := strings.CutPrefix(line, "Udp6"); ok {
			fields := strings.Fields(rest)
			add(fields[0], fields[1])
		}
	}
	return UDPCounters{In: sums["InDatagrams"], Out: sums["OutDatagrams"], NoPorts: sums["NoPorts"], InErrors: sums["InErrors"]}, nil
}
