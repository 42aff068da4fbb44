//go:build verbs

package main

import _ "github.com/xfab-io/xfab/fabric/verbs"
