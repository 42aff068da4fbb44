//go:build verbs && linux && cgo

package verbs

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"syscall"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
)

// explain words a local call that failed.
func explain(action string, err error) error {
	fault := transport.Faultf(transport.ErrUnsupported, "cannot %s: %v", action, err)
	switch {
	case errors.Is(err, syscall.ENOMEM):
		fault.Kind = transport.ErrLimit
		if limit := lockLimit(); limit != math.MaxInt {
			return fault.Try("raise the limit on locked memory, now %d KiB, with ulimit -l or systemd's LimitMEMLOCK", limit>>10)
		}
		return fault.Try("see what uses the device: rdma resource show")
	case errors.Is(err, syscall.EMFILE):
		fault.Kind = transport.ErrLimit
		return fault.Try("raise ulimit -n")
	}
	return fault.Try("see the kernel's log")
}

func explainRegister(size int, err error) error {
	switch {
	case errors.Is(err, syscall.EFAULT):
		return transport.Faultf(transport.ErrInvalid, "the RDMA device cannot pin these %d bytes", size).
			Try("memory that it writes must be writable, and not a shared mapping of a file on disk")
	case errors.Is(err, syscall.EPERM) && lockLimit() == 0:
		err = syscall.ENOMEM // the kernel's answer to any other limit
	}
	return explain(fmt.Sprintf("lock %d KiB for RDMA", (size+1023)>>10), err)
}

func explainRoute(to netip.AddrPort, err error) error {
	host := to.Addr()
	switch {
	case errors.Is(err, syscall.ENODEV), errors.Is(err, syscall.EADDRNOTAVAIL):
		return transport.Faultf(transport.ErrUnreachable, "the route to %s leaves by no RDMA device", host).
			Try("dial the peer's address on the RDMA network; compare \"ip route get %s\" with \"rdma link\"", host)
	case errors.Is(err, syscall.ENETUNREACH):
		return transport.Faultf(transport.ErrUnreachable, "there is no route to %s", host).Try("check the address, and \"ip route\"")
	case errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, syscall.EHOSTUNREACH):
		return transport.Faultf(transport.ErrUnreachable, "no host answers to %s", host).Try("check the address, and that the host is up")
	}
	return transport.Faultf(transport.ErrUnreachable, "no RDMA path to %s was found: %v", host, err).
		Try("check that \"rdma link\" shows the port as active")
}

// explainEvent returns nil for an event that does not end a link.
func explainEvent(peer netip.AddrPort, e ibv.Event) error {
	errno := syscall.Errno(-e.Status)
	switch e.Kind {
	case ibv.AddrError, ibv.RouteError:
		return explainRoute(peer, errno)
	case ibv.Unreachable:
		return transport.Faultf(transport.ErrUnreachable, "%s does not answer RDMA connection requests", peer).
			Try("check that its host has an RDMA device at that address and, for RoCE, that UDP port 4791 is open")
	case ibv.ConnectError:
		return transport.Faultf(transport.ErrUnreachable, "the RDMA connection to %s could not be set up", peer).Try("see the kernel's log on both hosts")
	case ibv.Rejected:
		return explainRejection(peer, e.Status, e.Private)
	case ibv.Disconnected:
		return transport.Faultf(transport.LostGone, "%s broke off the RDMA connection: its process ended, or it gave this one up", peer)
	case ibv.DeviceRemoval:
		return transport.Faultf(transport.ErrUnreachable, "the RDMA device that led to %s was removed", peer)
	}
	return nil
}

// Reasons for a rejection, in InfiniBand's connection manager, which RoCE shares.
const (
	rejectedNoListener = 8
	rejectedByProgram  = 28
)

var rejections = [...]string{
	1:  "it has no queue pair left",
	2:  "it has no end-to-end context left",
	3:  "it is out of resources",
	4:  "it waited too long for an answer",
	5:  "it does not support the request",
	6:  "it does not know this connection",
	7:  "it does not know this attempt to connect",
	9:  "it does not support reliable connections",
	10: "it still has an old connection to the same queue pair",
	11: "it has no such reliable datagram channel",
	12: "it does not accept the path's GID",
	13: "it does not accept the path's LID",
	14: "it does not accept the path's service level",
	15: "it does not accept the path's traffic class",
	16: "it does not accept the path's hop limit",
	17: "it does not accept the path's packet rate",
	18: "it does not accept the alternate path's GID",
	19: "it does not accept the alternate path's LID",
	20: "it does not accept the alternate path's service level",
	21: "it does not accept the alternate path's traffic class",
	22: "it does not accept the alternate path's hop limit",
	23: "it does not accept the alternate path's packet rate",
	24: "its connection manager is at another port",
	25: "it wants to be reached at another port",
	26: "it does not accept the path's MTU",
	27: "it cannot serve so many reads at once",
	29: "it does not accept the number of retries",
	30: "it has seen this connection's number before",
	31: "its connection manager is of another version",
	32: "it does not accept the path's flow label",
	33: "it does not accept the alternate path's flow label",
	35: "it does not support a vendor's option",
}

func explainRejection(peer netip.AddrPort, reason int, private []byte) error {
	refused := func(format string, args ...any) *transport.Fault {
		return transport.Faultf(transport.ErrRefused, format, args...)
	}
	switch theirVersion, detail, _ := parseGreeting(private); {
	case theirVersion != 0 && detail == refusedVersion:
		return rdma.OtherVersion(peer, theirVersion)
	case theirVersion != 0 && detail == refusedFull:
		return transport.Faultf(transport.ErrRejected, "%s has all the peers that it may have", peer).Try("raise its MaxPeers, or try later")
	case theirVersion != 0:
		return transport.Faultf(transport.ErrRejected, "the RDMA device of %s has no room for another connection", peer).
			Try("see that program's log, and its limit on locked memory")
	case reason == rejectedNoListener, reason == -int(syscall.ECONNREFUSED): // the latter is iWARP's
		return refused("nothing listens at %s", peer).Try("start the peer with the verbs back end, or check the port")
	case reason == rejectedByProgram:
		return refused("the program at %s refused the connection: it is not xfab, or it is closing", peer).Try("check the port")
	case reason < 0:
		return refused("%s refused the RDMA connection: %v", peer, syscall.Errno(-reason))
	case reason < len(rejections) && rejections[reason] != "":
		return refused("the host of %s refused the RDMA connection: %s", peer, rejections[reason])
	}
	return refused("the host of %s refused the RDMA connection for a reason newer than this version of xfab (code %d)", peer, reason)
}

// explainStatus words a failed work request, which always ends its connection.
func explainStatus(peer netip.AddrPort, device string, status ibv.Status) error {
	lost := func(format string, args ...any) *transport.Fault {
		return transport.Faultf(transport.ErrPeerLost, format, args...)
	}
	switch status {
	case ibv.RetriesExceeded, ibv.ResponseTimeout:
		return transport.Faultf(transport.LostSilent, "%s no longer acknowledges what %s sends", peer, device).
			Try("check the peer and the path, and that both ends have the same MTU")
	case ibv.ReceiverNotReady:
		return lost("%s has stopped taking messages", peer)
	case ibv.Flushed:
		return lost("%s shut the connection to %s down", device, peer).Try("see the peer's error, and the kernel's log")
	case ibv.RemoteAccess:
		return lost("the RDMA device of %s refused access to memory that it had granted", peer).Try("see whether the peer is shutting down")
	case ibv.RemoteInvalid, ibv.RemoteOperation, ibv.RemoteAborted:
		return lost("the RDMA device of %s could not carry out a request (%v)", peer, status).Try("see its kernel's log, and that both ends have the same MTU")
	case ibv.LocalLength, ibv.BadResponse, ibv.LocalAccess:
		return lost("%s sent what does not fit this connection (%v)", peer, status).Try("check that both ends have the same MTU")
	case ibv.LocalProtection:
		return lost("%s could not reach a local buffer", device).Try("keep memory mapped until its operation has completed")
	}
	return lost("%s failed on the connection to %s (%v)", device, peer, status).Try("see the kernel's log")
}
