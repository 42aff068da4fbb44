// Package labtest adds to package lab what only tests need: networks that end
// with the test, child processes made from the test binary, and faults.
package labtest
