// Package networks holds end-to-end tests of xfab on networks as they really are:
// routed, multi-homed, filtered, translated, stacked and changing. Each builds
// its network out of namespaces, uses only the public API, and checks which link
// carried the traffic. They need root.
//
// A test whose kind of device the kernel lacks, such as a VLAN, skips and says so.
//
// They need ip, tc, nft, ethtool, ping and tshark. Team, Open vSwitch, WireGuard, IPoIB, MPLS
// and SRv6 are not tested. VLANs, bonds and ESP are also tested in package vagrant/guest.
package networks
