//go:build ofi && linux && cgo

package ofi

import (
	"math"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
)

const (
	optionVNI     = "vni"
	optionService = "service"

	shareVNI = "give both sides a VNI that both jobs may use, as the option vni=N; SLINGSHOT_VNIS lists a job's"
)

// findVNI reads the options. For one that is absent, the provider finds the job's own.
func (p *profile) findVNI(options map[string]string) (err error) {
	vni, err := rdma.Number(options, optionVNI, 1, math.MaxUint16)
	if err != nil {
		return err
	}
	service, err := rdma.Number(options, optionService, 1, math.MaxInt32)
	p.cookie, p.service = uint32(max(vni, 0)), uint32(max(service, 0))
	return err
}

func vniNotGranted(p *profile) error {
	if p.service == 0 {
		return transport.Faultf(transport.ErrAuth, "this process has no cxi service").
			Try("launch it by the workload manager, or set the options %s and %s; cxi_service list shows the services", optionService, optionVNI)
	}
	return transport.Faultf(transport.ErrAuth, "cxi refused the VNI %d of service %d", p.cookie, p.service).Try(shareVNI)
}
