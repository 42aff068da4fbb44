-- A Wireshark dissector for xfab's native protocol, version 2, as
-- fabric/internal/transport/udp/wire/doc.go describes it.
-- Load it with "-X lua_script:xfab.lua", or copy it into the personal Lua plugins folder.

local xfab = Proto("xfab", "xfab fabric")

local DEFAULT_PORT = 7640
local MAGIC, VERSION = 0xFA, 2
local HEADER, CHECKSUM, TAG = 16, 4, 16
local FRAME_HEADER, HAS_DATA, HAS_OPTIONS = 4, 0x80, 0x04
local DIRECT_FIELDS = 56 -- of a direct request, before its checksum and padding

local types = {
	[1] = "Data", [2] = "DirectRequest", [3] = "DirectReply",
	[16] = "Hello", [17] = "Cookie", [18] = "Connect", [19] = "Accept", [20] = "Refuse", [21] = "Reset",
}
local options = { [0] = "End", "Padding", "Range", "Duplicate", "Keepalive interval", "Skip", "Skip cause", "Abort" }
for kind, name in ipairs({ "keepalive", "tail probe", "socket probe", "bypass probe", "path challenge" }) do
	options[15 + kind], options[31 + kind] = "Ping (" .. name .. ")", "Pong (" .. name .. ")"
end
-- Each frame's name, and then its fields. The rest of a frame is data.
local layouts = {
	"Hello inset", "Welcome", "Reject code inset", "Close", "Message tag", "Notify tag region offset inset",
	"Placed verdict", "Rendezvous tag length code region", "Taken value code", "Withdraw value", "Flush value",
	"Flushed value", "Credit value code", "Starved value", "Full value code", "Recall value", "Release value",
	"Write slot length region offset", "Read slot length region offset", "FetchAdd slot operand region offset",
	"CompareSwap slot operand expect region offset", "Done slot value verdict", "Cancel slot", "WriteData", "ReadData",
	"NextMessage", "WriteList slot offset code", "ReadList slot offset code", "Dropped value", "Bulk", "Served",
}
local frames = {}
for kind, layout in ipairs(layouts) do
	frames[kind] = layout:match("%a+")
end
local verbs = { [4] = "Read", "FetchAdd", "CompareSwap" }
local verdicts = { [0] = "ok", "bad key", "denied", "out of range", "misaligned", "faulted" }
local aborts = { "closed", "silence", "protocol violation", "no AF_XDP" }
local refusals = {
	"not listening", "full", "other version", "secret needed", "secret unwanted", "wrong secret", "no AF_XDP", "no route",
}

local f = xfab.fields
f.version = ProtoField.uint8("xfab.version", "Version")
f.type = ProtoField.uint8("xfab.type", "Type", base.DEC, types)
f.to_socket = ProtoField.bool("xfab.to_socket", "To the kernel's socket", 8, nil, 0x01)
f.ack_now = ProtoField.bool("xfab.ack_now", "Acknowledge now", 8, nil, 0x02)
f.has_options = ProtoField.bool("xfab.has_options", "Has options", 8, nil, HAS_OPTIONS)
f.bypass_fails = ProtoField.bool("xfab.bypass_fails", "The bypass fails", 8, nil, 0x08)
f.session = ProtoField.uint64("xfab.session", "Session", base.HEX)
f.number = ProtoField.uint32("xfab.number", "Packet number")
f.checksum = ProtoField.uint32("xfab.checksum", "CRC32C", base.HEX)
f.mac = ProtoField.bytes("xfab.mac", "Authentication tag")
f.sealed = ProtoField.bytes("xfab.sealed", "Encrypted")
f.data = ProtoField.bytes("xfab.data", "Data")

f.secret = ProtoField.bool("xfab.secret", "Has a secret", 8, nil, 0x01)
f.cookie = ProtoField.bytes("xfab.cookie", "Cookie")
f.features = ProtoField.uint32("xfab.features", "Features", base.HEX)
f.timeout = ProtoField.uint32("xfab.timeout_ms", "Peer timeout (ms)")
f.serial = ProtoField.uint32("xfab.serial", "Session count")
f.address = ProtoField.ipv6("xfab.address", "Address at which the sender was reached")
f.port = ProtoField.uint16("xfab.port", "Own port")
f.refusal = ProtoField.uint8("xfab.refusal", "Refusal", base.DEC, refusals)

f.stream_offset = ProtoField.uint32("xfab.stream_offset", "Stream offset")
f.ack = ProtoField.uint32("xfab.ack", "Acknowledged")
f.grant = ProtoField.uint16("xfab.grant", "Grant")
f.backlog = ProtoField.uint16("xfab.backlog", "Backlog")
f.option = ProtoField.uint8("xfab.option", "Option", base.DEC, options)
f.range_start = ProtoField.uint32("xfab.range.start", "Start")
f.range_end = ProtoField.uint32("xfab.range.end", "End")
f.abort = ProtoField.uint8("xfab.abort", "Reason", base.DEC, aborts)
f.value = ProtoField.uint64("xfab.value", "Value")

f.frame = ProtoField.uint8("xfab.frame", "Frame", base.DEC, frames)
f.arrived = ProtoField.uint8("xfab.arrived", "Messages arrived")
f.size = ProtoField.uint16("xfab.size", "Size")
f.tag = ProtoField.uint64("xfab.tag", "Tag", base.HEX)
f.word = ProtoField.uint64("xfab.word", "Data word", base.HEX)
f.slot = ProtoField.uint8("xfab.slot", "Slot")
f.code = ProtoField.uint64("xfab.code", "Code")
f.verb = ProtoField.uint8("xfab.verb", "Verb", base.DEC, verbs)
f.op = ProtoField.uint64("xfab.op", "Operation")
f.region = ProtoField.uint32("xfab.region", "Region")
f.offset = ProtoField.uint64("xfab.offset", "Offset in the region")
f.length = ProtoField.uint64("xfab.length", "Length")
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
-- at which offsets the frames of its stream start.
local ends

function xfab.init()
	ends = {}
end

local function end_of(id)
	local key = id:tohex()
	ends[key] = ends[key] or { starts = { [0] = true } }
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
	-- varint reads one, and adds it if a field is given.
	function r.varint(field)
		local value, start = UInt64(0), r.at
		for i = 0, math.min(r.left(), 10) - 1 do
			local byte = range(start + i, 1):uint()
			value = value:bor(UInt64(byte % 128):lshift(7 * i))
			if byte < 128 then
				if field then
					tree:add(field, range(start, i + 1), field == f.verdict and value:lower() % 256 or value)
				end
				r.skip(i + 1)
				return value:lower()
			end
		end
		r.skip(range:len())
		return 0
	end
	return r
end

local function dissect_frame(range, tree, notes)
	local first = range(0, 1):uint()
	local kind = first % HAS_DATA
	local name = frames[kind] or "Unknown frame"
	local r = reader(range, tree:add(f.frame, range, kind))
	r.skip(1)
	r.add(name:find("Data$") and f.slot or f.arrived, 1)
	r.add(f.size, 2)
	for field in (layouts[kind] or ""):gmatch(" (%a+)") do
		if field == "tag" then
			r.add(f.tag, 8)
			r.add(f.word, first >= HAS_DATA and 8 or 0)
		elseif field == "slot" then
			r.add(f.slot, 1)
		elseif field == "region" then
			r.add(f.region, 4)
			r.skip(16) -- the key's secret token
		elseif field == "inset" then
			r.add(f.data, r.varint())
		else
			r.varint(f[field])
		end
	end
	while name:find("List$") and r.left() > 0 do
		r.add(f.region, 4)
		r.skip(16)
		r.varint(f.offset)
		r.varint(f.length)
	end
	-- A bulk frame may hold the key of the session's TCP connections.
	if name ~= "Bulk" then
		r.add(f.data)
	end
	notes[#notes + 1] = name
end

-- tiles is whether whole frames fill a range exactly.
local function tiles(range)
	local at = 0
	while at + FRAME_HEADER <= range:len() and frames[range(at, 1):uint() % HAS_DATA] do
		at = at + FRAME_HEADER + range(at + 2, 2):le_uint()
	end
	return at == range:len()
end

-- Frames may span packets, so each one read tells where the next starts. Once
-- that is lost, a packet made of whole frames is a new start.
local function dissect_stream(range, offset, state, tree, notes)
	local size, at = range:len(), 0
	while at < size and not state.starts[(offset + at) % 2 ^ 32] do
		at = at + 1
	end
	if at == size and tiles(range) then
		at = 0
	end
	if at > 0 then
		tree:add(f.data, range(0, at)):append_text(" (continued)")
		notes[#notes + 1] = "Continued"
	end
	while at + FRAME_HEADER <= size do
		local whole = FRAME_HEADER + range(at + 2, 2):le_uint()
		dissect_frame(range(at, math.min(whole, size - at)), tree, notes)
		at = at + whole
		state.starts[(offset + at) % 2 ^ 32] = true
	end
end

-- The dissect functions of bodies return whether the body is well formed.
local function dissect_data(body, has_options, state, tree, notes)
	local r = reader(body, tree)
	r.add(f.stream_offset, 4)
	r.add(f.ack, 4)
	r.add(f.grant, 2)
	r.add(f.backlog, 2)
	while has_options do
		local kind = r.left() > 0 and body(r.at, 1):uint()
		local name = options[kind]
		if name == "End" or name == "Padding" then
			r.skip(name == "End" and 1 or r.left())
			break
		elseif r.left() < 9 then
			return false
		end
		local value = reader(body(r.at + 1, 8), tree:add(f.option, body(r.at, 9), kind))
		if name == "Range" then
			value.add(f.range_start, 4)
			value.add(f.range_end, 4)
		elseif name == "Abort" or name == "Skip cause" then
			value.add(name == "Abort" and f.abort or f.verdict, 1)
		else
			value.add(f.value)
		end
		notes[#notes + 1] = name
		r.skip(9)
	end
	if r.left() > 0 then
		dissect_stream(body(r.at), body(0, 4):le_uint(), state, tree, notes)
	end
	return r.left() >= 0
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
		r.add(f.verb, 1)
		notes[1] = r.left() > 0 and verbs[body(r.at - 1, 1):uint()] or nil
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
			r.add(f.address, 16)
			r.add(f.port, 2)
			r.add(f.serial, 4)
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
	for _, flag in ipairs({ f.to_socket, f.ack_now, f.has_options, f.bypass_fails }) do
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
		tree:add(f.mac, packet(HEADER))
	elseif name == "Data" and end_of(id).secret and size + CHECKSUM >= TAG then
		tree:add(f.sealed, packet(HEADER))
		notes[1] = "encrypted"
	elseif size < 0 or not checksum_is_good(packet(0, HEADER + size + CHECKSUM):tvb()) then
		tree:add_proto_expert_info(e.checksum)
		notes[1] = "bad checksum"
	else
		local good = name == "Reset" or name == "Unknown"
		if size > 0 and name == "Data" then
			good = dissect_data(packet(HEADER, size), bit.band(packet(3, 1):uint(), HAS_OPTIONS) ~= 0, end_of(id), tree, notes)
		elseif size > 0 then
			good = dissect_other(name, packet(HEADER, size), id, tree, notes)
		end
		tree:add_le(f.checksum, packet(HEADER + size, CHECKSUM))
		if not good then
			tree:add_proto_expert_info(e.malformed)
		end
	end
	name = name == "Data" and string.format("Data #%d", packet(12, 4):le_uint()) or name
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
