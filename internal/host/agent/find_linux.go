package agent

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strconv"
	"syscall"

	"github.com/xfab-io/xfab/internal/host/unixsock"
)

// Query returns the status of an interface's agent.
func Query(ifindex int) (Status, error) { return command(ifindex, opStatus) }

// Down ends an interface's agent, and returns its last status once the program is detached.
func Down(ifindex int) (Status, error) { return command(ifindex, opDown) }

// MayHoldPorts is whether an agent runs in this network namespace. One holds a
// client's port until it has seen the client's death, a moment after others may.
func MayHoldPorts() bool {
	names, _ := unixsock.Find("agent") // without /proc, no client finds one either
	return len(names) > 0
}

// List returns the status of every agent in this network namespace that
// answers, and an error that names those that do not.
func List() ([]Status, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	names, err := unixsock.Find("agent")
	if err != nil {
		return nil, err
	}
	var all []Status
	var errs []error
	for _, iface := range interfaces {
		if !slices.ContainsFunc(names, func(name string) bool { return unixsock.IsKind(name, agentKind(iface.Index)) }) {
			continue
		}
		if s, err := Query(iface.Index); err == nil {
			all = append(all, s)
		} else if !errors.Is(err, ErrNoAgent) {
			errs = append(errs, err)
		}
	}
	return all, errors.Join(errs...)
}

func command(ifindex int, op string) (s Status, err error) {
	err = ask(ifindex, func(conn *unixsock.Conn) (err error) {
		defer conn.Close()
		s, err = exchange(conn, op)
		return err
	})
	return s, err
}

func exchange(conn *unixsock.Conn, op string) (Status, error) {
	if err := conn.Send(request{Version: protocolVersion, Op: op}); err != nil {
		return Status{}, err
	}
	r, err := awaitPlain(conn, exchangeTimeout)
	if err != nil || r.Status == nil {
		return Status{}, cmp.Or(err, errSenseless)
	}
	r.Status.version = cmp.Or(r.Version, 1)
	r.Status.PID = int(conn.Peer.Pid) // as this process's namespace numbers it
	if op != opStatus {
		if _, err := awaitPlain(conn, exchangeTimeout); errors.Is(err, os.ErrDeadlineExceeded) {
			return Status{}, err
		}
	}
	return *r.Status, nil
}

// ask runs talk on a connection to the interface's agent, and leaves it open
// only if talk succeeds.
func ask(ifindex int, talk func(*unixsock.Conn) error) error {
	names, err := unixsock.Find(agentKind(ifindex))
	if err != nil {
		return explain(err)
	}
	return explain(askAmong(names, ifindex, talk))
}

func askAmong(names []string, ifindex int, talk func(*unixsock.Conn) error) error {
	impostor := ""
	for _, name := range names {
		conn, err := unixsock.Dial(name)
		if err := explain(err); explained(err) {
			return fmt.Errorf("reach the agent: %w", err)
		}
		if err != nil {
			continue
		}
		if !genuine(conn) {
			impostor = fmt.Sprintf(" (process %d claims to, but is not root's)", conn.Peer.Pid)
			conn.Close()
			continue
		}
		if err = talk(conn); err == nil {
			return nil
		}
		conn.Close()
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return notAnswering(conn, "the agent of "+interfaceName(ifindex))
		case !hungUp(err):
			return err
		}
		// That agent has just ended, or lost the interface to another.
	}
	name := interfaceName(ifindex)
	return refuse(ErrNoAgent, "no agent serves %s%s: run 'sudo xfab up %s'", name, impostor, name)
}

// genuine is whether the other end may be taken for an agent. A user namespace hides
// who that is, and then it must prove that it administers this network namespace.
func genuine(conn *unixsock.Conn) bool {
	if !conn.PeerHidden() {
		return trusted(conn.Peer.Uid)
	}
	return conn.AskToVouch(func(self int) error {
		if err := conn.Send(request{Version: protocolVersion, Op: opHello}, self); err != nil {
			return err
		}
		_, err := awaitPlain(conn, helloTimeout)
		return err
	})
}

// hungUp is whether err says that the other end has closed the connection.
func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

func interfaceName(ifindex int) string {
	if iface, err := net.InterfaceByIndex(ifindex); err == nil {
		return iface.Name
	}
	return "#" + strconv.Itoa(ifindex)
}
