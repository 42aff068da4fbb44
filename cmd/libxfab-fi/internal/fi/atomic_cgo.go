//go:build provider

package fi

// #include <rdma/fi_atomic.h>
import "C"

// An Op is an atomic operation of fi_atomic(3).
type Op uint8

// The operations.
const (
	OpMin        Op = C.FI_MIN
	OpMax        Op = C.FI_MAX
	OpSum        Op = C.FI_SUM
	OpProd       Op = C.FI_PROD
	OpLogicalOr  Op = C.FI_LOR
	OpLogicalAnd Op = C.FI_LAND
	OpLogicalXor Op = C.FI_LXOR
	OpOr         Op = C.FI_BOR
	OpAnd        Op = C.FI_BAND
	OpXor        Op = C.FI_BXOR
	OpRead       Op = C.FI_ATOMIC_READ
	OpWrite      Op = C.FI_ATOMIC_WRITE
	OpSwapEQ     Op = C.FI_CSWAP
	OpSwapNE     Op = C.FI_CSWAP_NE
	OpSwapLE     Op = C.FI_CSWAP_LE
	OpSwapLT     Op = C.FI_CSWAP_LT
	OpSwapGE     Op = C.FI_CSWAP_GE
	OpSwapGT     Op = C.FI_CSWAP_GT
	OpSwapMasked Op = C.FI_MSWAP
)
