// Package rpc makes calls, each a request and its reply, between fabric endpoints.
//
// A call runs at most once. Requests and replies are bytes, in whatever encoding
// the program likes. To move large data without a copy, put an [rma.Key] in the
// request and let the handler read or write that memory.
package rpc
