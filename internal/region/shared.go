package region

// The id of a region that an XDP program can serve has its top bit set. It then
// holds the region's entry in the program's table above its slot in the Table.
const (
	sharedBit = 1 << 31
	// mappableBit, in an id without sharedBit, marks memory that a peer on the host may map.
	mappableBit = 1 << 30
	slotBits    = 20
	// SharedEntries is the length of the program's table.
	SharedEntries = sharedBit >> slotBits
)

// Share adds an entry to the id that a Table gave out, if there is room in it.
func (r *Ref) Share(entry uint32) bool {
	if r.ID >= 1<<slotBits {
		return false
	}
	r.ID |= sharedBit | entry<<slotBits
	return true
}

// Shared tells whether the owner's XDP program may be able to serve the region.
func (r *Ref) Shared() bool { return r.ID&sharedBit != 0 }

// Entry is a shared region's place in the program's table.
func (r *Ref) Entry() uint32 { return r.ID >> slotBits % SharedEntries }

// MarkMappable tells peers on this host, by the id, to ask for the region's memory.
func (r *Ref) MarkMappable() { r.ID |= mappableBit }

// Mappable tells whether MarkMappable was called.
func (r *Ref) Mappable() bool { return r.ID&(sharedBit|mappableBit) == mappableBit }

func (r *Ref) slot() uint32 {
	if r.Shared() {
		return r.ID % (1 << slotBits)
	}
	return r.ID &^ mappableBit
}
