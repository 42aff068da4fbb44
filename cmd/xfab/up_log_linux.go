package main

import (
	"io"
	"log/slog"
	"log/syslog"
	"net"
	"os"
	"runtime/debug"
)

// syslogSocket is where a background agent, which has no standard error, reports.
var syslogSocket = "/dev/log"

// logPlace says where that is.
func logPlace() string {
	if _, err := os.Stat(syslogSocket); err != nil {
		return "none, since no syslog runs here; use --foreground to see warnings, and why the agent ends"
	}
	return "warnings, and why the agent ends, go to syslog (journalctl -t xfab)"
}

// agentLogger logs to stderr, or for a background agent only what matters, to syslog.
func agentLogger(stderr io.Writer) *slog.Logger {
	if !inBackground() {
		return slog.New(slog.NewTextHandler(stderr, nil))
	}
	logCrashes()
	return slog.New(slog.NewTextHandler(syslogWriter{}, &slog.HandlerOptions{Level: slog.LevelWarn}))
}

// logCrashes has the runtime send a panic's report to syslog, if there is one.
func logCrashes() {
	conn, err := net.DialUnix("unixgram", nil, &net.UnixAddr{Name: syslogSocket})
	if err != nil {
		return
	}
	defer conn.Close()
	if file, err := conn.File(); err == nil {
		defer file.Close()
		_ = debug.SetCrashOutput(file, debug.CrashOptions{}) // there is nowhere to tell of a failure
	}
}

// syslogWriter connects for each line, since lines are rare and syslog may start later.
type syslogWriter struct{}

func (syslogWriter) Write(line []byte) (int, error) {
	w, err := syslog.Dial("unixgram", syslogSocket, syslog.LOG_DAEMON|syslog.LOG_WARNING, "xfab")
	if err != nil {
		return 0, err
	}
	defer w.Close()
	return w.Write(line)
}
