package wire

// # Packets
//
// This is version 2, and testdata/packets.txt has samples. A small message takes 44 bytes more
// than its own: 28 here, 12 for its frame, and a checksum.
//
// # The header
//
//	offset  size     field
//	0       1        magic, 0xFA
//	1       1        version
//	2       1        type: 1 data, 2 direct request, 3 direct reply, 16 hello, 17 cookie, 18 connect, 19
//	                 accept, 20 refuse, 21 reset
//	3       1        flags: 1 leave it to the socket, 2 acknowledge now, 4 options follow, 8 the
//	                 sender's unmarked packets get lost
//	4       8        the receiver's session id
//	12      4        the low half of the packet number
//	16               the body
//	end     4 or 16  CRC32C of all before it, or a tag for data and resets under a Secret
//
// The header is in the clear, for the XDP program. The dialer draws the session id at random.
// Its own end has the lowest bit clear and the listener's has it set. Sessions are found by id
// alone, so a peer's address may change.
//
// # Handshake
//
//	dialer                                    listener
//	hello    has a secret?, padded to 64  ->
//	                                      <-  cookie   16 bytes: a MAC of the id and the dialer's address
//	connect  cookie, parameters           ->
//	                                      <-  accept   parameters
//
// The parameters are features (4; 1 asks for no GSO batches), PeerTimeout in milliseconds (4),
// the sender's own address (16) and port (2), its count of sessions (4), and for shared memory a
// hash of its boot (8), its network namespace (8) and its wishes (1). A reset bears that count,
// and one from before the session is ignored. Under a Secret the parameters travel inside the
// two messages of a Noise handshake.
//
// The listener keeps nothing, and sends no more than it received, until the cookie comes back. A
// cookie lasts 10 to 20 s, and makes at most one session. The dialer repeats after 10 ms, then
// more slowly, until PeerTimeout or an ICMP error. Instead of an answer may come a refusal: 1
// not listening, 2 full, 3 version, 4 secret needed, 5 secret unwanted, 6 secret wrong, 7 no
// AF_XDP, 8 no route.
//
// Every version keeps the header, the hello and refusal 3, which bears the older of the two
// versions and is followed by the refuser's own. A data packet for an unknown session is
// answered by a reset, which is how a restart shows within a round trip.
//
// # Data
//
//	offset  size  field
//	16      4     offset: the place of the packet's bytes in the stream
//	20      4     acknowledgement: how much of the other stream has arrived without a gap
//	24      2     grant: the packet number from which on the receiver must send no data
//	26      2     backlog: how many more packets of data the sender has
//	28            options, if flagged, and then the bytes
//
// The first three are the low bits of numbers that never wrap. Lost bytes go again under a new
// packet number. An option is a type and 8 bytes. Unknown ones are skipped.
//
//	type      option           value
//	0, 1      end, padding     none; bytes follow the end, and nothing the padding
//	2         range            start (4) and end (4) of bytes that arrived after a gap, counted from the
//	                           acknowledgement; up to 32
//	3         duplicate        one more than the offset of bytes that arrived twice
//	4         interval         how rarely the sender would like keepalives, in milliseconds
//	5, 6      skip, its cause  so many bytes of a data frame will never come, since their memory was
//	                           withdrawn. One byte with no cause ends the stream
//	7         abort            1 closed, 2 silence, 3 protocol violation, 4 no AF_XDP
//	16 to 20  ping             a keepalive, a tail probe, an MTU probe, a probe of AF_XDP, or a
//	                           challenge to a new address
//	32 to 36  pong             the value of that ping
//
// # Direct packets
//
// A lone read of up to 256 bytes or an atomic can travel outside the stream, so that the
// target's XDP program can turn the request into its reply. Both are 76 bytes, or 36 plus the
// data rounded up to 8 if that is more.
//
//	packet   after the header
//	request  operation (8), offset (8), operand (8), expected value (8), token (16), region id (4),
//	         length (2), verb (1: 4 read, 5 fetch-add, 6 compare-swap), zero (1), CRC32C of all before
//	         it (4), padding
//	reply    operation (8), length (2), verdict (1), 1 if the program answered (1), zero (4), data,
//	         padding, CRC32C
//
// # Under a Secret
//
// HKDF-SHA256 turns the Secret into a pre-shared key for Noise_NNpsk0_25519_AESGCM_SHA256
// (github.com/flynn/noise), with the session id in the prologue. That authenticates both sides
// and gives each direction a fresh key. From it HKDF derives an AES-256-GCM key for each 2²⁴
// packets. The nonce is the packet number, and the header is associated data. Each byte of the
// stream is delivered once, so a replayed packet delivers nothing. A reset carries HMAC-SHA256
// under a second key from the Secret, and is valid for one session.
