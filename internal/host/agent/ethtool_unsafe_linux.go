package agent

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// ethtool runs a command that needs no privilege, and reports whether the driver has it.
func ethtool[T any](iface string, command *T) bool {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	request := struct {
		name [unix.IFNAMSIZ]byte
		data *T
		_    [24]byte // the rest of struct ifreq
	}{data: command}
	copy(request.name[:unix.IFNAMSIZ-1], iface)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
	return errno == 0
}

func driverName(iface string) string {
	info := unix.EthtoolDrvinfo{Cmd: unix.ETHTOOL_GDRVINFO}
	if !ethtool(iface, &info) {
		return ""
	}
	return unix.ByteSliceToString(info.Driver[:])
}

// channels is struct ethtool_channels.
type channels struct {
	command                      uint32
	maxRx, maxTx, _, maxCombined uint32
	rx, tx, _, combined          uint32
}

// channelsOf is all zeros if the driver does not say.
func channelsOf(iface string) channels {
	c := channels{command: unix.ETHTOOL_GCHANNELS}
	if !ethtool(iface, &c) {
		return channels{}
	}
	return c
}

// receiveRing is how many buffers a receive queue holds, or zero if the driver does not say.
func receiveRing(iface string) int {
	rings := struct {
		command uint32
		_       [4]uint32 // the maxima
		rx      uint32
		_       [3]uint32
	}{command: unix.ETHTOOL_GRINGPARAM}
	if !ethtool(iface, &rings) {
		return 0
	}
	return int(rings.rx)
}

// Offloads says which of the offloads that speed up kernel UDP are on.
func (d Device) Offloads() (checksum, segmentation, gro bool) {
	on := func(command uint32) bool {
		value := struct{ command, data uint32 }{command: command}
		return ethtool(d.Name, &value) && value.data != 0
	}
	return on(unix.ETHTOOL_GTXCSUM), on(unix.ETHTOOL_GGSO), on(unix.ETHTOOL_GGRO)
}
