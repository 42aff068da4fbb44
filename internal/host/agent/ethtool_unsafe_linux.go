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

// receiveChannels is zero if the driver does not say.
func receiveChannels(iface string) int {
	channels := struct {
		command                 uint32
		_                       [4]uint32 // the maxima
		rx, tx, other, combined uint32
	}{command: unix.ETHTOOL_GCHANNELS}
	if !ethtool(iface, &channels) {
		return 0
	}
	return int(channels.rx + channels.combined)
}

// Offloads says which of the offloads that speed up kernel UDP are on.
func (d Device) Offloads() (checksum, segmentation, gro bool) {
	on := func(command uint32) bool {
		value := struct{ command, data uint32 }{command: command}
		return ethtool(d.Name, &value) && value.data != 0
	}
	return on(unix.ETHTOOL_GTXCSUM), on(unix.ETHTOOL_GGSO), on(unix.ETHTOOL_GGRO)
}
