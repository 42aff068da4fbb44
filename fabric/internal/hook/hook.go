// Package hook gives the packages above fabric what its API does not. Package fabric fills it in.
package hook

// CountWithParent has a service, a *fabric.Endpoint, count in the Stats of the
// endpoint that it was opened from. It is for a service that the program never sees.
var CountWithParent func(service any)
