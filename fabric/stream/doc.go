// Package stream gives a net.Conn and a net.Listener on any back end of package
// fabric, so that net/http, crypto/tls, gRPC and the like run on it unchanged.
//
// [Listen] and [Dial] take an open endpoint and share its port and links, but
// none of its messages. A connection is one [fabric.Peer].
//
// docs/streams.md compares a stream with a TCP connection, and gives its format.
package stream
