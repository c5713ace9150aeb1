//! What a port can do, and what two ports can do together.

use serde::{Deserialize, Serialize};

use super::sys::abi::{DeviceAttr, PortAttr};

/// Enough small requests in flight to hide a round trip. More would only take pinned memory.
const DEPTH: u32 = 512;
/// Soft-RoCE takes 1 GiB of pages in a region, whatever it reports, and an unaligned 1 GiB touches a page more.
/// Other NICs lose nothing by the split.
const REGION: u64 = 1 << 29;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// An `ibv_mtu`.
    pub mtu: u32,
    /// Work requests in a send queue.
    pub depth: u32,
    /// Reads that a pair may have outstanding.
    pub reads_issued: u8,
    /// Reads that a pair may be answering.
    pub reads_served: u8,
    /// Bytes in a work request.
    pub message: u32,
}

impl Limits {
    pub fn of(device: &DeviceAttr, port: &PortAttr) -> Self {
        Self {
            mtu: port.active_mtu,
            depth: (device.max_qp_wr.min(device.max_cqe).max(1) as u32).min(DEPTH),
            reads_issued: device.max_qp_init_rd_atom.clamp(1, 128) as u8,
            reads_served: device.max_qp_rd_atom.clamp(1, 128) as u8,
            message: port.max_msg_sz,
        }
    }

    /// Our limits on a connection to `peer`.
    pub fn toward(self, peer: Self) -> Self {
        Self {
            mtu: self.mtu.min(peer.mtu),
            reads_issued: self.reads_issued.min(peer.reads_served),
            reads_served: self.reads_served.min(peer.reads_issued),
            message: self.message.min(peer.message).max(1),
            ..self
        }
    }
}

/// The bytes in one of a device's memory regions: a power of two.
pub fn largest_region(device: &DeviceAttr) -> u64 {
    1 << device.max_mr_size.clamp(4096, REGION).ilog2()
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
                ..Default::default()
            };
            let port = PortAttr {
                active_mtu,
                max_msg_sz,
                ..Default::default()
            };
            Limits::of(
                &DeviceAttr {
                    max_cqe: 1 << 20,
                    ..device
                },
                &port,
            )
        };
        let large = limits(5, 1 << 30, 32768, 256, 16);
        let small = limits(3, 1 << 16, 64, 32, 4);
        let settled = Limits {
            mtu: 3,
            depth: DEPTH,
            reads_issued: 4,
            reads_served: 16,
            message: 1 << 16,
        };
        assert_eq!(large.toward(small), settled);
        assert_eq!(
            small.toward(large),
            Limits {
                depth: 64,
                reads_issued: 16,
                reads_served: 4,
                ..settled
            }
        );
    }

    #[test]
    fn regions_are_a_power_of_two_within_the_limit() {
        let largest = |max_mr_size| {
            largest_region(&DeviceAttr {
                max_mr_size,
                ..Default::default()
            })
        };
        assert_eq!([largest(u64::MAX), largest(100 << 20)], [REGION, 64 << 20]);
    }
}
