// Package unixsock lets xfab's processes on one host find each other, learn who
// the other is, and trade messages and descriptors.
//
// Its sockets have abstract names, which belong to a network namespace and end
// with their process. Anyone may take any such name, so a name proves nothing:
// each has a random end, which nobody can take first, and whoever dials judges
// what answers by its credentials.
package unixsock
