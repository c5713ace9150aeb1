//! What a port can do, and what two ports can do together.

use serde::{Deserialize, Serialize};

use super::sys::abi::{DeviceAttr, PortAttr};

/// The deepest send queue. It has enough small requests in flight to hide a round trip, and more
/// would only take pinned memory.
const MAX_DEPTH: u32 = 512;
/// The largest memory region. Soft-RoCE takes 1 GiB of pages in a region, whatever it reports, and
/// an unaligned 1 GiB touches a page more. Other NICs lose nothing by the split.
const MAX_REGION: u64 = 1 << 29;

/// The limits of a port, or of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// The size of a packet, as an `ibv_mtu`.
    pub mtu: u32,
    /// The work requests in a send queue.
    pub depth: u32,
    /// The reads that a queue pair may have outstanding.
    pub reads_issued: u8,
    /// The reads that a queue pair may be answering.
    pub reads_served: u8,
    /// The bytes in a work request.
    pub message: u32,
}

impl Limits {
    pub fn of(device: &DeviceAttr, port: &PortAttr) -> Self {
        let device_depth = device.max_qp_wr.min(device.max_cqe).max(1) as u32;

        Self {
            mtu: port.active_mtu,
            depth: device_depth.min(MAX_DEPTH),
            reads_issued: device.max_qp_init_rd_atom.clamp(1, 128) as u8,
            reads_served: device.max_qp_rd_atom.clamp(1, 128) as u8,
            message: port.max_msg_sz,
        }
    }

    /// Our limits on a connection to `peer`.
    pub fn toward(self, peer: Self) -> Self {
        Self {
            mtu: self.mtu.min(peer.mtu),
            depth: self.depth,
            reads_issued: self.reads_issued.min(peer.reads_served),
            reads_served: self.reads_served.min(peer.reads_issued),
            message: self.message.min(peer.message).max(1),
        }
    }
}

/// The most bytes in one of a device's memory regions, which is a power of two.
pub fn largest_region(device: &DeviceAttr) -> u64 {
    1 << device.max_mr_size.clamp(4096, MAX_REGION).ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_settle_on_what_the_weaker_can_do() {
        let limits = |active_mtu, max_msg_sz, max_qp_wr, max_qp_init_rd_atom, max_qp_rd_atom| {
            let device = DeviceAttr {
                max_qp_wr,
                max_qp_init_rd_atom,
                max_qp_rd_atom,
                max_cqe: 1 << 20,
                ..Default::default()
            };
            let port = PortAttr {
                active_mtu,
                max_msg_sz,
                ..Default::default()
            };
            Limits::of(&device, &port)
        };
        let large = limits(5, 1 << 30, 32768, 256, 16);
        let small = limits(3, 1 << 16, 64, 32, 4);

        let from_large = Limits {
            mtu: 3,
            depth: MAX_DEPTH,
            reads_issued: 4,
            reads_served: 16,
            message: 1 << 16,
        };
        assert_eq!(large.toward(small), from_large);

        let from_small = Limits {
            depth: 64,
            reads_issued: 16,
            reads_served: 4,
            ..from_large
        };
        assert_eq!(small.toward(large), from_small);
    }

    #[test]
    fn regions_are_a_power_of_two_within_the_limit() {
        let largest = |max_mr_size| {
            largest_region(&DeviceAttr {
                max_mr_size,
                ..Default::default()
            })
        };

        assert_eq!(largest(u64::MAX), MAX_REGION);
        assert_eq!(largest(100 << 20), 64 << 20);
    }
}
