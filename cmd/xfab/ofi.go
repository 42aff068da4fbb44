//go:build ofi

package main

import _ "github.com/xfab-io/xfab/fabric/ofi" // the back ends "gni" and "ofi:PROVIDER"
