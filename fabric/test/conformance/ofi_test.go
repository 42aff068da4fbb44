//go:build ofi

package conformance

import _ "github.com/xfab-io/xfab/fabric/ofi"
