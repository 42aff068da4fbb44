package main

import (
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

const syslogVariable = "XFAB_TEST_SYSLOG"

// No test writes to the machine's own log.
func init() { syslogSocket = os.Getenv(syslogVariable) }

func TestBackgroundAgentTellsSyslogWhyItEnds(t *testing.T) {
	h := labtest.Pair(t, lab.LinkOptions{}).Hosts[0]
	path := filepath.Join(t.TempDir(), "log")
	log, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: path})
	labtest.Must(t, err)
	defer log.Close()
	t.Setenv(syslogVariable, path)
	upInBackground(t, h).says(t, exitDone, "go to syslog")
	labtest.Run(t, h.Namespace, "ip", "link", "del", lab.Interface)

	labtest.Must(t, log.SetDeadline(time.Now().Add(time.Minute)))
	for line := make([]byte, 4096); ; {
		n, err := log.Read(line)
		labtest.Must(t, err)
		if containsAll(string(line[:n]), []string{"xfab[", "the agent has ended", "lab0 is gone"}) {
			return
		}
	}
}
