package labtest

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// startDetour makes a tap device, and harms and returns every frame sent to it.
func (im *Impairment) startDetour(name string) {
	t := im.t
	t.Helper()
	Must(t, im.middle.Sysctl("net.ipv6.conf.default.disable_ipv6", "1")) // the tap must send nothing of its own
	tap, err := im.middle.Tap(name, false)
	Must(t, errors.Join(err, im.middle.Sysctl("net.ipv6.conf.default.disable_ipv6", "0")))
	t.Cleanup(func() { _ = tap.Close() })

	go func() {
		buf := make([]byte, 1<<16)
		for {
			n, err := tap.Read(buf)
			if err != nil {
				return // the test has ended
			}
			im.harm(tap, buf[:n])
		}
	}()
}

func (im *Impairment) harm(tap *os.File, frame []byte) {
	send := func(frame []byte) { _, _ = tap.Write(frame) } // a failure is one more lost frame
	sendLate := func() {
		kept := slices.Clone(frame)
		time.AfterFunc(rand.N(im.faults.Late), func() { send(kept) })
	}
	f := im.faults
	switch draw := rand.Float64() * (f.Duplicate + f.Reorder + f.Corrupt); {
	case draw < f.Duplicate:
		im.duplicated.Add(1)
		send(frame)
		sendLate()
	case draw < f.Duplicate+f.Reorder:
		im.reordered.Add(1)
		sendLate()
	default:
		if flipBit(frame) {
			im.corrupted.Add(1)
		}
		send(frame)
	}
}

// flipBit flips a random bit of a frame's UDP payload and mends the UDP
// checksum, so that only the protocol's own check can notice.
func flipBit(frame []byte) bool {
	const ethernetLen, ipv6Len, udpLen = 14, 40, 8
	be := binary.BigEndian
	ipLen := ipv6Len
	if be.Uint16(frame[12:]) == unix.ETH_P_IP {
		ipLen = int(frame[ethernetLen]&0xf) * 4
	}
	udp := frame[ethernetLen+ipLen:]
	if len(udp) < udpLen+2 {
		return false
	}
	word := udp[udpLen+2*rand.N((len(udp)-udpLen)/2):]
	before := be.Uint16(word)
	after := before ^ 1<<rand.N(16)
	be.PutUint16(word, after)

	if checksum := be.Uint16(udp[6:]); checksum != 0 {
		sum := uint32(^checksum) + uint32(^before) + uint32(after) // RFC 1624
		sum = sum&0xffff + sum>>16
		if checksum = ^uint16(sum + sum>>16); checksum == 0 {
			checksum = 0xffff // zero would mean "none"
		}
		be.PutUint16(udp[6:], checksum)
	}
	return true
}
