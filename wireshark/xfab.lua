-- A Wireshark dissector for xfab's native protocol, version 1, as
-- docs/protocol.md describes it. Load it with "-X lua_script:xfab.lua", or copy
-- it into the personal Lua plugins folder.

local xfab = Proto("xfab", "xfab fabric")

local DEFAULT_PORT = 7640
local MAGIC, VERSION = 0xFA, 1
local HEADER, CHECKSUM, TAG = 16, 4, 16
local RECORD_HEADER = 3
local DIRECT_FIELDS = 56 -- of a direct request, before its checksum and padding

local types = {
	[1] = "Data", [2] = "DirectRequest", [3] = "DirectReply",
	[16] = "Hello", [17] = "Cookie", [18] = "Connect", [19] = "Accept", [20] = "Refuse", [21] = "Reset",
}
local frames = {
	[0] = "Padding", "Ping", "Ack (fast lane)", "Ack (kernel lane)", "Challenge", "Response", "Abort",
	[8] = "Stream", [9] = "WriteData", [10] = "ReadData",
}
local records = {
	"Message", "Write", "LongWrite", "Read", "FetchAdd", "CompareSwap", "Proceed", "Done", "Cancel", "Finish", "Repeat",
}
local verdicts = { [0] = "ok", "bad key", "denied", "out of range", "misaligned" }
local aborts = { "closed", "silence", "protocol violation", "no AF_XDP" }
local refusals = {
	"not listening", "full", "other version", "secret needed", "secret unwanted", "wrong secret", "no AF_XDP", "no route",
}

local f = xfab.fields
f.version = ProtoField.uint8("xfab.version", "Version")
f.type = ProtoField.uint8("xfab.type", "Type", base.DEC, types)
f.lane = ProtoField.uint8("xfab.lane", "Lane", base.DEC, { [0] = "fast", "kernel" }, 0x01)
f.ack_now = ProtoField.bool("xfab.ack_now", "Acknowledge now", 8, nil, 0x02)
f.prefers_fast = ProtoField.bool("xfab.prefers_fast", "Prefers the fast lane", 8, nil, 0x04)
f.session = ProtoField.uint64("xfab.session", "Session", base.HEX)
f.number = ProtoField.uint32("xfab.number", "Packet number")
f.checksum = ProtoField.uint32("xfab.checksum", "CRC32C", base.HEX)
f.tag = ProtoField.bytes("xfab.tag", "Authentication tag")
f.sealed = ProtoField.bytes("xfab.sealed", "Encrypted")
f.data = ProtoField.bytes("xfab.data", "Data")

f.secret = ProtoField.bool("xfab.secret", "Has a secret", 8, nil, 0x01)
f.cookie = ProtoField.bytes("xfab.cookie", "Cookie")
f.features = ProtoField.uint32("xfab.features", "Features", base.HEX)
f.timeout = ProtoField.uint32("xfab.timeout_ms", "Peer timeout (ms)")
f.capacity = ProtoField.uint32("xfab.capacity", "Capacity (bytes)")
f.refusal = ProtoField.uint8("xfab.refusal", "Refusal", base.DEC, refusals)

f.received = ProtoField.uint64("xfab.received", "Stream bytes received")
f.frame = ProtoField.uint8("xfab.frame", "Frame", base.DEC, frames)
f.ack_delay = ProtoField.uint16("xfab.ack.delay_us", "Delay (us)")
f.ack_largest = ProtoField.uint32("xfab.ack.largest", "Largest")
f.ack_gap = ProtoField.uint16("xfab.ack.gap", "Gap")
f.ack_run = ProtoField.uint16("xfab.ack.run", "Run")
f.token = ProtoField.uint64("xfab.token", "Token", base.HEX)
f.abort = ProtoField.uint8("xfab.abort", "Reason", base.DEC, aborts)
f.stream_offset = ProtoField.uint64("xfab.stream_offset", "Stream offset")
f.piece_offset = ProtoField.uint32("xfab.piece_offset", "Offset in the transfer")

f.record = ProtoField.uint8("xfab.record", "Record", base.DEC, records)
f.record_size = ProtoField.uint16("xfab.record_size", "Size")
f.op = ProtoField.uint64("xfab.op", "Operation")
f.region = ProtoField.uint32("xfab.region", "Region")
f.offset = ProtoField.uint64("xfab.offset", "Offset in the region")
f.length = ProtoField.uint32("xfab.length", "Length")
f.operand = ProtoField.uint64("xfab.operand", "Operand")
f.expect = ProtoField.uint64("xfab.expect", "Expected")
f.verdict = ProtoField.uint8("xfab.verdict", "Verdict", base.DEC, verdicts)
f.by_program = ProtoField.bool("xfab.by_program", "Answered by the XDP program", 8, nil, 0x01)

local e = xfab.experts
e.checksum = ProtoExpert.new("xfab.bad_checksum", "Bad CRC32C, or encrypted since before the capture", expert.group.CHECKSUM, expert.severity.WARN)
e.malformed = ProtoExpert.new("xfab.malformed", "Malformed xfab packet", expert.group.MALFORMED, expert.severity.ERROR)
e.version = ProtoExpert.new("xfab.unknown_version", "Unknown xfab version", expert.group.UNDECODED, expert.severity.WARN)

local crc_table = {}
for i = 0, 255 do
	local c = i
	for _ = 1, 8 do
		c = bit.bxor(bit.rshift(c, 1), bit.band(c, 1) == 1 and 0x82F63B78 or 0)
	end
	crc_table[i] = c
end

local function checksum_is_good(packet)
	local size = packet:len() - CHECKSUM
	local bytes, c = packet:raw(0, size), 0xFFFFFFFF
	for i = 1, size do
		c = bit.bxor(bit.rshift(c, 8), crc_table[bit.band(bit.bxor(c, bytes:byte(i)), 0xFF)])
	end
	return bit.bnot(c) % 2 ^ 32 == packet(size, CHECKSUM):le_uint()
end

-- What earlier packets have shown, by session end: whether it has a secret, and
-- at which offsets the records of its stream start.
local ends

function xfab.init()
	ends = {}
end

local function end_of(id)
	local key = id:tohex()
	ends[key] = ends[key] or { starts = { [0] = true }, cut = {} }
	return ends[key]
end

-- A reader adds consecutive fields of a range to a tree, as far as they fit.
local function reader(range, tree)
	local r = { at = 0 }
	function r.left()
		return range:len() - r.at
	end
	function r.skip(size)
		r.at = r.at + size
	end
	function r.add(field, size)
		size = size or r.left()
		r.skip(size)
		if size > 0 and r.left() >= 0 then
			tree:add_le(field, range(r.at - size, size))
		end
	end
	return r
end

local function dissect_record(range, tree, notes)
	local kind = range(0, 1):uint()
	local name = records[kind] or "Unknown record"
	local r = reader(range, tree:add(f.record, range, kind))
	r.skip(1)
	r.add(f.record_size, 2)
	notes[#notes + 1] = name
	if name == "Repeat" and r.left() > 0 then
		kind = range(RECORD_HEADER, 1):uint()
		name = records[kind]
		r.add(f.record, 1)
	end
	if kind >= 2 and kind <= 6 then
		r.add(f.op, 8)
		r.add(f.region, 4)
		r.skip(16) -- the key's secret token
		r.add(f.offset, 8)
	elseif kind >= 7 and kind <= 9 then
		r.add(f.op, 8)
		r.add(f.verdict, 1)
	end
	if name == "LongWrite" or name == "Read" then
		r.add(f.length, 4)
	elseif name == "FetchAdd" or name == "CompareSwap" then
		r.add(f.operand, 8)
		r.add(f.expect, name == "CompareSwap" and 8 or 0)
	end
	r.add(f.data)
end

-- tiles is whether whole records fill a range exactly.
local function tiles(range)
	local at = 0
	while at + RECORD_HEADER <= range:len() and records[range(at, 1):uint()] do
		at = at + RECORD_HEADER + range(at + 1, 2):le_uint()
	end
	return at == range:len()
end

-- Records may span packets, so each one read tells where the next starts. In a
-- capture that began later, a piece made of whole records is a new start.
local function dissect_stream(range, offset, state, tree, notes)
	local size, cut = range:len(), state.cut[offset]
	if cut and #cut + size >= RECORD_HEADER then -- the last piece ended inside a record's header
		local _, low, high = (cut .. range:tvb():raw(0, RECORD_HEADER - #cut)):byte(1, 3)
		state.starts[offset - #cut + RECORD_HEADER + low + high * 256] = true
	end
	local at = 0
	while at < size and not state.starts[offset + at] do
		at = at + 1
	end
	if at == size and tiles(range) then
		at = 0
	end
	if at > 0 then
		tree:add(f.data, range(0, at)):append_text(" (continued)")
		notes[#notes + 1] = "Continued"
	end
	while at + RECORD_HEADER <= size do
		local whole = RECORD_HEADER + range(at + 1, 2):le_uint()
		dissect_record(range(at, math.min(whole, size - at)), tree, notes)
		at = at + whole
		state.starts[offset + at] = true
	end
	if at < size then
		state.cut[offset + size] = range(at):tvb():raw()
	end
end

-- frame_size is the length of the frame that starts range, or nil if there is none.
local function frame_size(range)
	local name, left = frames[range(0, 1):uint()], range:len()
	local sizes = {
		Padding = left, Ping = 1, Challenge = 9, Response = 9, Abort = 2,
		Stream = math.max(left, 10), WriteData = math.max(left, 14), ReadData = math.max(left, 14),
	}
	local size = name and (sizes[name] or 8 + (left > 1 and 4 * range(1, 1):uint() or 0))
	return size and size <= left and size or nil
end

local function dissect_frame(range, state, tree, notes)
	local kind = range(0, 1):uint()
	local name = frames[kind]
	tree = tree:add(f.frame, range, kind)
	local r = reader(range, tree)
	r.skip(1)
	if name == "Stream" then
		r.add(f.stream_offset, 8)
		return dissect_stream(range(9), range(1, 8):le_uint64():tonumber(), state, tree, notes)
	elseif name == "WriteData" or name == "ReadData" then
		r.add(f.op, 8)
		r.add(f.piece_offset, 4)
		r.add(f.data)
	elseif name == "Challenge" or name == "Response" then
		r.add(f.token, 8)
	elseif name == "Abort" then
		r.add(f.abort, 1)
	elseif name:find("^Ack") then
		name = "Ack"
		r.skip(1)
		r.add(f.ack_delay, 2)
		r.add(f.ack_largest, 4)
		while r.left() > 0 do
			r.add(f.ack_gap, 2)
			r.add(f.ack_run, 2)
		end
	end
	notes[#notes + 1] = name
end

-- The dissect functions of bodies return whether the body is well formed.
local function dissect_data(body, state, tree, notes)
	local r = reader(body, tree)
	r.add(f.received, 8)
	while r.left() > 0 do
		local size = frame_size(body(r.at))
		if not size then
			return false
		end
		dissect_frame(body(r.at, size), state, tree, notes)
		r.skip(size)
	end
	return r.left() == 0
end

local function dissect_other(name, body, id, tree, notes)
	local r = reader(body, tree)
	if name == "Hello" then
		r.add(f.secret, 1)
		local secret = body(0, 1):uint() % 2 == 1
		end_of(id).secret, end_of(id:bxor(1)).secret = secret, secret
	elseif name == "Refuse" then
		r.add(f.refusal, 1)
		notes[#notes + 1] = refusals[body(0, 1):uint()]
	elseif name == "DirectRequest" then
		r.add(f.op, 8)
		r.add(f.offset, 8)
		r.add(f.operand, 8)
		r.add(f.expect, 8)
		r.skip(16) -- the key's secret token
		r.add(f.region, 4)
		r.add(f.length, 2)
		r.add(f.record, 1)
		notes[1] = r.left() > 0 and records[body(r.at - 1, 1):uint()] or nil
	elseif name == "DirectReply" then
		r.add(f.op, 8)
		r.add(f.length, 2)
		r.add(f.verdict, 1)
		r.add(f.by_program, 1)
		r.skip(4)
		r.add(f.data, r.left() >= 0 and body(8, 2):le_uint() or 0)
	elseif name == "Cookie" then
		r.add(f.cookie, 16)
	elseif name == "Connect" or name == "Accept" then
		r.add(f.cookie, name == "Connect" and 16 or 0)
		if end_of(id).secret then
			r.add(f.sealed)
		else
			r.add(f.features, 4)
			r.add(f.timeout, 4)
			r.add(f.capacity, 4)
		end
	else
		r.add(f.data)
	end
	return r.left() >= 0
end

-- dissect_packet returns a few words for the Info column.
local function dissect_packet(packet, root)
	local tree = root:add(xfab, packet())
	local name, id = types[packet(2, 1):uint()] or "Unknown", packet(4, 8):le_uint64()
	tree:add(f.version, packet(1, 1))
	tree:add(f.type, packet(2, 1))
	for _, flag in ipairs({ f.lane, f.ack_now, f.prefers_fast }) do
		tree:add(flag, packet(3, 1))
	end
	tree:add_le(f.session, packet(4, 8))
	tree:add_le(f.number, packet(12, 4))
	if packet(1, 1):uint() ~= VERSION then
		tree:add_proto_expert_info(e.version)
		return "Unknown version"
	end

	local notes, size = {}, packet:len() - HEADER - CHECKSUM
	if name == "DirectRequest" then
		size = math.min(size, DIRECT_FIELDS)
	end
	if packet:len() < packet:reported_len() then
		notes[1] = "cut short by the capture"
	elseif name == "Reset" and size + CHECKSUM == TAG then
		tree:add(f.tag, packet(HEADER))
	elseif name == "Data" and end_of(id).secret and size + CHECKSUM >= TAG then
		tree:add(f.sealed, packet(HEADER))
		notes[1] = "encrypted"
	elseif size < 0 or not checksum_is_good(packet(0, HEADER + size + CHECKSUM):tvb()) then
		tree:add_proto_expert_info(e.checksum)
		notes[1] = "bad checksum"
	else
		local good = name == "Reset" or name == "Unknown"
		if size > 0 and name == "Data" then
			good = dissect_data(packet(HEADER, size), end_of(id), tree, notes)
		elseif size > 0 then
			good = dissect_other(name, packet(HEADER, size), id, tree, notes)
		end
		tree:add_le(f.checksum, packet(HEADER + size, CHECKSUM))
		if not good then
			tree:add_proto_expert_info(e.malformed)
		end
	end
	if name == "Data" then
		name = string.format("%s #%d", packet(3, 1):uint() % 2 == 1 and "Kernel" or "Fast", packet(12, 4):le_uint())
	end
	local summary = #notes > 0 and name .. ": " .. table.concat(notes, ", ") or name
	tree:append_text(", " .. summary)
	return summary
end

-- A capture on a host shows a GSO batch as one datagram. Its
-- packets have one length, one session, and consecutive numbers.
local function segment_size(tvb)
	local next_number = Struct.pack("<I4", (tvb(12, 4):le_uint() + 1) % 2 ^ 32)
	local found = tvb:raw():find(tvb:raw(4, 8) .. next_number, HEADER + 1, true)
	return found and tvb(found - 5, 1):uint() == MAGIC and found - 5 or tvb:len()
end

function xfab.dissector(tvb, pinfo, root)
	if tvb:len() < HEADER or tvb(0, 1):uint() ~= MAGIC then
		return 0
	end
	pinfo.cols.protocol = "XFAB"
	local step, count, first = segment_size(tvb), 0, nil
	for at = 0, tvb:len() - HEADER, step do
		local packet = step == tvb:len() and tvb or tvb(at, math.min(step, tvb:len() - at)):tvb()
		local summary = dissect_packet(packet, root)
		count, first = count + 1, first or summary
	end
	pinfo.cols.info = count > 1 and string.format("%s (batch of %d)", first, count) or first
	return tvb:len()
end

DissectorTable.get("udp.port"):add(DEFAULT_PORT, xfab)

-- On any other port, a good checksum gives the conversation away.
xfab:register_heuristic("udp", function(tvb, pinfo, root)
	if tvb:len() < HEADER + CHECKSUM or tvb(0, 1):uint() ~= MAGIC or tvb(1, 1):uint() ~= VERSION or not checksum_is_good(tvb) then
		return false
	end
	pinfo.conversation = xfab
	xfab.dissector(tvb, pinfo, root)
	return true
end)
