//go:build verbs

package conformance

import _ "github.com/xfab-io/xfab/fabric/verbs"
