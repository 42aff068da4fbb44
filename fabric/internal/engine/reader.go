package engine

import (
	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// maxControl bounds a frame that needs no credit.
const maxControl = 2 << 10

// reader finds the frames in a peer's stream of bytes. A frame that arrives whole
// is read in place, and the bytes of a data frame are placed as they come.
type reader struct {
	start  [headerSize]byte
	header header
	// tag is the latest eager message's.
	tag uint64
	// have counts the bytes of start that have come, and left those of the frame that have not.
	have, left int
	// gathered is the start of a frame that arrives in parts, or nil.
	gathered *container.Buffer
	// offset counts the bytes that have been read, and ahead those of them that a chunk
	// brought and the transport has yet to.
	offset uint64
	ahead  int
}

// Received implements transport.Events.
func (ev *events) Received(b []byte) (frames int) {
	p, r := (*Peer)(ev), &ev.reader
	if r.ahead > 0 {
		n := min(r.ahead, len(b))
		b, r.ahead = b[n:], r.ahead-n
	}
	r.offset += uint64(len(b))
	for len(b) > 0 && p.state < closing {
		if r.have == 0 && len(b) >= headerSize {
			if h := parseHeader(b); headerSize+h.length() <= len(b) && !h.isData() {
				p.onFrame(h, b[headerSize:headerSize+h.length()])
				b, frames = b[headerSize+h.length():], frames+1
				continue
			}
		}
		if r.have < headerSize {
			n := copy(r.start[r.have:], b)
			if r.have, b = r.have+n, b[n:]; r.have < headerSize {
				break
			}
			r.header = parseHeader(r.start[:])
			r.left = r.header.length()
		}
		part := b[:min(r.left, len(b))]
		b, r.left = b[len(part):], r.left-len(part)
		switch {
		case r.header.isData():
			p.onData(r.header, part, len(part), region.OK)
		case r.left == 0 && r.gathered == nil:
			p.onFrame(r.header, part)
		default:
			p.gather(part)
		}
		if r.left == 0 {
			r.have = 0
			frames++
		}
	}
	p.engine.events++
	p.engine.noteActive(p)
	if p.outbox.Len() > 0 {
		p.pump()
	}
	return frames
}

// Skipped implements transport.Events.
func (ev *events) Skipped(n int, cause region.Verdict) {
	p, r := (*Peer)(ev), &ev.reader
	if r.have < headerSize || !r.header.isData() || n > r.left {
		p.violated("it skipped bytes that are no data")
		return
	}
	if r.left, r.offset = r.left-n, r.offset+uint64(n); r.left == 0 {
		r.have = 0
	}
	p.onData(r.header, nil, n, cause)
}

// gather joins the parts of a frame, whose memory is covered by the peer's credit.
func (p *Peer) gather(part []byte) {
	r := &p.reader
	if r.gathered == nil {
		size := r.header.length()
		if size > maxControl && (p.state < open || size > min(p.granted()+maxNotify, transport.MaxFrame)) {
			p.violated("it sent a frame that is too long")
			return
		}
		r.gathered = container.NewBuffer(size)
	}
	if r.gathered.Bytes = append(r.gathered.Bytes, part...); r.left == 0 {
		p.onFrame(r.header, r.gathered.Bytes)
		r.gathered.Free()
		r.gathered = nil
	}
}

// onFrame acts on the frame that h and b make up.
func (p *Peer) onFrame(h header, b []byte) {
	if h.arrived() > 0 && !p.confirm(p.confirmed+h.arrived()) {
		return
	}
	switch kind := h.kind(); {
	case kind == frameNextMessage && p.state == open:
		if p.charge(len(b)) {
			p.deliver(p.reader.tag, 0, b)
		}
	case kind == frameMessage && p.state == open:
		if tag, data, body := splitTag(h, b); body == nil {
			p.violated(cutShort)
		} else if p.reader.tag = tag; p.charge(len(body)) {
			p.deliver(tag, data, body)
		}
	default:
		p.onControl(h, b)
	}
}

const cutShort = "a frame is cut short"

func (p *Peer) onControl(h header, b []byte) {
	var f frame
	switch {
	case !f.parse(h, b):
		p.violated(cutShort)
	case f.kind >= firstOptional:
	case f.kind == frameCredit:
		p.onCredit(&f)
	case f.kind == frameServed && p.welcomed:
		p.onServed(&f)
	case p.state == open:
		p.handle(&f)
	case p.state < open:
		p.handshake(&f)
	case f.kind == frameClose:
		p.sawClose = true
		p.windDown(p.err)
	}
}

func (p *Peer) handle(f *frame) {
	switch f.kind {
	case frameWrite, frameRead, frameFetchAdd, frameCompareSwap:
		p.serve(f)
	case frameWriteList, frameReadList:
		p.serveList(f)
	case frameDone:
		p.onDone(f)
	case frameCancel:
		p.onCancel(f)
	case frameRendezvous:
		p.onRendezvous(f)
	case frameNotify:
		p.onNotify(f)
	case frameTaken:
		p.onTaken(f)
	case frameWithdraw:
		p.onWithdraw(f)
	case frameDropped:
		p.onDropped(f)
	case frameBulk:
		p.onBulk(f)
	case framePlaced:
		p.onPlaced(f)
	case frameFlush:
		p.flushOwed = f.number
		p.answerFlush()
	case frameFlushed:
		p.onFlushed(f)
	case frameStarved:
		p.onStarved(f)
	case frameFull:
		p.onFull(f)
	case frameRecall:
		p.onRecall(f)
	case frameRelease:
		p.onRelease(f)
	case frameClose:
		p.reportOffloaded()
		p.control(frame{kind: frameClose})
		p.windDown(errPeerClosed)
	default:
		p.violated("it sent a kind of frame that does not belong here")
	}
}

// violated cuts off a peer that has broken the protocol.
func (p *Peer) violated(how string) {
	p.abort(transport.Faultf(transport.LostProtocol, "the peer broke the protocol: %s", how).
		Try("check that both sides run a released version of xfab"))
}
