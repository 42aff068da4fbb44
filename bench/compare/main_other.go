//go:build !linux

package main

import "log"

func main() { log.Fatal("compare: xfab runs only on Linux") }
