//! How a port is reached, on InfiniBand or on RoCE.

use serde::{Deserialize, Serialize};

use super::{
    limits::Limits,
    ports::Gid,
    sys::abi::{AhAttr, GlobalRoute},
};
use crate::transport::nic::PortAddress;

/// The address of a port that is up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    /// The port's number on its device.
    pub port: u8,
    pub gid: Gid,
    /// Only InfiniBand has one.
    pub lid: Option<u16>,
    /// It takes only packets that carry GIDs, as a virtual function of an InfiniBand NIC may.
    pub needs_gids: bool,
    pub limits: Limits,
}

impl Address {
    /// The address vector of a queue pair that leads from this port to `to`.
    ///
    /// InfiniBand goes by LID within a subnet, unless a port needs GIDs too. RoCE, and routed
    /// InfiniBand, go by GID.
    pub fn vector_to(&self, to: &Self) -> AhAttr {
        let by_lid = AhAttr {
            port_num: self.port,
            dlid: to.lid.unwrap_or(0),
            ..Default::default()
        };

        let is_one_subnet = self.shares_prefix_with(to, 8);
        if to.lid.is_some() && is_one_subnet && !self.needs_gids && !to.needs_gids {
            return by_lid;
        }

        AhAttr {
            is_global: 1,
            grh: GlobalRoute {
                dgid: to.gid.octets(),
                sgid_index: self.gid.index,
                hop_limit: 64,
                ..Default::default()
            },
            ..by_lid
        }
    }

    /// Whether the two GIDs agree in their first so many bytes.
    fn shares_prefix_with(&self, other: &Self, bytes: usize) -> bool {
        self.gid.octets()[..bytes] == other.gid.octets()[..bytes]
    }
}

impl PortAddress for Address {
    fn is_compatible_with(&self, other: &Self) -> bool {
        self.gid.kind == other.gid.kind
            && self.gid.address.is_ipv4() == other.gid.address.is_ipv4()
            && self.gid.is_link_local() == other.gid.is_link_local()
    }

    /// A GID carries no netmask, so this assumes the usual ones: /24 and /64.
    fn shares_subnet_with(&self, other: &Self) -> bool {
        // An IPv4 address is the last four of a GID's sixteen bytes.
        let prefix = if self.gid.address.is_ipv4() { 15 } else { 8 };
        self.shares_prefix_with(other, prefix)
    }

    /// A RoCE port has a link-local address as soon as it is up. For InfiniBand, those are normal.
    fn is_configured(&self) -> bool {
        self.lid.is_some() || !self.gid.is_link_local()
    }

    fn largest_message(&self) -> usize {
        self.limits.message as usize
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::ports::GidKind::{self, *},
        *,
    };

    fn address(kind: GidKind, ip: &str) -> Address {
        Address {
            port: 1,
            gid: Gid {
                index: 3,
                kind,
                address: ip.parse().unwrap(),
            },
            lid: (kind == InfiniBand).then_some(9),
            needs_gids: false,
            limits: Limits::of(&Default::default(), &Default::default()),
        }
    }

    fn roce(ip: &str) -> Address {
        address(RoceV2, ip)
    }

    #[test]
    fn infiniband_adds_gids_if_either_port_needs_them() {
        let plain = address(InfiniBand, "fe80::1");
        let needy = Address {
            needs_gids: true,
            ..address(InfiniBand, "fe80::2")
        };

        for (from, to) in [(plain, needy), (needy, plain)] {
            let vector = from.vector_to(&to);
            assert_eq!(vector.is_global, 1);
            assert_eq!(vector.dlid, 9);
            assert_eq!(vector.grh.dgid, to.gid.octets());
        }
    }

    #[test]
    fn infiniband_goes_by_lid_and_roce_by_gid() {
        let vector = address(InfiniBand, "fe80::1").vector_to(&address(InfiniBand, "fe80::2"));
        assert_eq!(vector.is_global, 0);
        assert_eq!(vector.dlid, 9);

        let vector = roce("192.0.2.1").vector_to(&roce("192.0.2.2"));
        assert_eq!(vector.is_global, 1);
        assert_eq!(vector.dlid, 0);
        assert_eq!(vector.grh.sgid_index, 3);
        assert_eq!(vector.grh.dgid[10..], [255, 255, 192, 0, 2, 2]);
    }

    #[test]
    fn ports_are_compatible_within_one_protocol_family_and_scope() {
        assert!(roce("10.0.1.1").is_compatible_with(&roce("10.9.1.1")));
        assert!(roce("fe80::1").is_compatible_with(&roce("fe80::2")));

        assert!(!roce("10.0.1.1").is_compatible_with(&address(RoceV1, "10.0.1.2")));
        assert!(!roce("10.0.1.1").is_compatible_with(&roce("2001:db8::1")));
        assert!(!roce("fe80::1").is_compatible_with(&roce("2001:db8::1")));
    }

    #[test]
    fn subnets_are_taken_as_24_or_64_bits() {
        assert!(roce("10.0.1.1").shares_subnet_with(&roce("10.0.1.2")));
        assert!(!roce("10.0.1.1").shares_subnet_with(&roce("10.0.2.1")));

        assert!(roce("2001:db8::1").shares_subnet_with(&roce("2001:db8:0:0:ff00::2")));
        assert!(!roce("2001:db8::1").shares_subnet_with(&roce("2001:db8:0:1::1")));
    }

    #[test]
    fn only_roce_needs_more_than_a_link_local_address() {
        assert!(!roce("fe80::1").is_configured());
        assert!(roce("10.0.1.1").is_configured());
        assert!(address(InfiniBand, "fe80::1").is_configured());
    }
}
