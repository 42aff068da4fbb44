//go:build linux

package conformance

import (
	"context"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/rma"
)

// Promise 3: no notice of data that is not there.

const wrongTag, rightTag = 1, 2

// onlyRightNotices shares a region, and fails on a message that should not have been sent.
func onlyRightNotices(s *side) {
	s.Listen()
	s.Share("key", make([]byte, mib), all)
	for buf := make([]byte, 64*kib); ; {
		m, err := s.E.Recv(s.Ctx, anything, buf)
		s.Must(err)
		if m.Tag == wrongTag {
			s.Fatalf("a message followed a failed write")
		} else if m.Tag != rightTag {
			return
		}
	}
}

// notices is one message of each kind.
func notices(p *fabric.Peer, key rma.Key, tag uint64) []fabric.Op {
	return []fabric.Op{
		{Kind: fabric.OpSend, ID: tag, Peer: p, Tag: tag},
		{Kind: fabric.OpSend, ID: tag, Peer: p, Tag: tag, Buf: make([]byte, 64*kib)},
		{Kind: fabric.OpWriteNotify, ID: tag, Peer: p, Tag: tag, Key: key, Buf: make([]byte, 8)},
		{Kind: fabric.OpWriteNotify, ID: tag, Peer: p, Tag: tag, Key: key, Buf: make([]byte, 64*kib)},
		{Kind: fabric.OpWriteNotify, ID: tag, Peer: p, Tag: tag, Key: key, Buf: make([]byte, 8), Fence: true},
	}
}

// takeNotices takes n completions, among which the wrong notices must have failed with kind.
func takeNotices(s *side, n int, kind error) {
	s.Helper()
	for _, c := range s.Take(n) {
		switch c.ID {
		case rightTag:
			s.Must(c.Err)
		case wrongTag:
			if s.Fails(c.Err, kind, "earlier write").InDoubt && c.Kind == fabric.OpSend {
				s.Errorf("%q is in doubt", c.Err)
			}
		}
	}
}

func TestP03NoMessageFollowsAFailedWrite(t *testing.T) {
	run(t, onlyRightNotices, func(s *side) {
		p, key := s.Dial(), s.Key("key")
		good := fabric.Op{Kind: fabric.OpWrite, ID: rightTag, Peer: p, Key: key, Buf: make([]byte, 8)}
		for _, kind := range []fabric.OpKind{fabric.OpWrite, fabric.OpWriteNotify, fabric.OpFetchAdd, fabric.OpCompareSwap} {
			// This side refuses the first key's offset, and the peer the second's.
			for _, badKey := range []rma.Key{key, forge(s, key, all, 2*mib)} {
				bad := fabric.Op{Kind: kind, Peer: p, Key: badKey, Offset: mib, Tag: wrongTag, Buf: make([]byte, 8)}
				for _, notice := range notices(p, key, wrongTag) {
					s.Q.Post(bad, notice)
					takeNotices(s, 2, rma.ErrRange)

					// The write has failed by now, and its completion lies untaken.
					s.Q.Post(bad)
					s.Must(p.Flush(s.Ctx))
					s.Q.Post(notice)
					takeNotices(s, 2, rma.ErrRange)
				}
				ops := notices(p, key, rightTag)
				for range s.Count(100) {
					ops = append(ops, good)
				}
				ops = append(append(ops, bad, good), notices(p, key, wrongTag)...)
				s.Q.Post(ops...)
				takeNotices(s, len(ops), rma.ErrRange)
			}
		}
		s.Do(notices(p, key, rightTag)...)
		s.Send(p, 0, nil)
	})
}

func TestP03NoMessageFollowsACancelledOrRefusedWrite(t *testing.T) {
	run(t, onlyRightNotices, func(s *side) {
		p, key := s.Dial(), s.Key("key")
		write, wrong := fabric.Op{Kind: fabric.OpWrite, ID: 7, Peer: p, Key: key, Buf: make([]byte, 8), Fence: true}, notices(p, key, wrongTag)
		s.Pause(0)
		s.Q.Post(fabric.Op{Kind: fabric.OpRead, ID: rightTag, Peer: p, Key: key, Buf: make([]byte, 8)}, write)
		s.Q.Post(wrong...)
		s.Q.Cancel(write.ID)
		s.Resume(0)
		takeNotices(s, 2+len(wrong), context.Canceled)

		limit := s.E.Limits().MaxQueued
		for range limit {
			s.Q.Post(fabric.Op{}) // fails at once, and so fills the queue
		}
		s.Q.Post(write)
		s.Take(limit)
		s.Q.Post(wrong...)
		takeNotices(s, 1+len(wrong), fabric.ErrLimit)
		s.Send(p, 0, nil)
	})
}

func TestP03FailedWriteSparesUnrelatedMessages(t *testing.T) {
	run(t, onlyRightNotices, func(s *side) {
		p, other, key := s.Dial(), s.Dial(), s.Key("key")
		for _, badKey := range []rma.Key{key, forge(s, key, all, 2*mib)} {
			bad := fabric.Op{Kind: fabric.OpWrite, Peer: p, Key: badKey, Offset: mib, Buf: make([]byte, 8)}
			right := notices(p, key, rightTag)

			s.E.NewQueue().Post(bad)
			s.Do(right...)
			s.Q.Post(append([]fabric.Op{bad}, notices(other, key, rightTag)...)...)
			s.Send(p, rightTag, nil)
			takeNotices(s, 1+len(right), nil)

			read := bad
			read.Kind = fabric.OpRead
			s.Q.Post(append([]fabric.Op{read}, right...)...)
			takeNotices(s, 1+len(right), nil)

			// Once its completion is taken the program knows, though others lie behind it.
			s.Q.Post(bad)
			s.Must(p.Flush(s.Ctx))
			s.Q.Post(fabric.Op{})
			multiproc.Equal(s, "the first completion", s.Take(1)[0].Kind, fabric.OpWrite)
			s.Q.Post(right...)
			takeNotices(s, 1+len(right), nil)
		}
		s.Send(p, 0, nil)
	})
}

func TestP03NoFencedFlagFollowsAFailedWrite(t *testing.T) {
	run(t, onlyRightNotices, func(s *side) {
		p, key := s.Dial(), s.Key("key")
		for _, kind := range []fabric.OpKind{fabric.OpWrite, fabric.OpFetchAdd, fabric.OpCompareSwap} {
			for _, badKey := range []rma.Key{key, forge(s, key, all, 2*mib)} {
				s.Q.Post(fabric.Op{Kind: fabric.OpWrite, Peer: p, Key: badKey, Offset: mib, Buf: make([]byte, 8)},
					fabric.Op{Kind: kind, ID: wrongTag, Peer: p, Key: key, Buf: []byte{1}, Operand: 1, Fence: true})
				takeNotices(s, 2, rma.ErrRange)
			}
		}
		flag := make([]byte, 8)
		s.Must(p.Read(s.Ctx, key, 0, flag))
		s.Same("the flag", flag, make([]byte, 8))
		s.Send(p, 0, nil)
	})
}
