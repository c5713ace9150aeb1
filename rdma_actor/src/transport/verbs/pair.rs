//! Brings a queue pair from new to connected.

use std::{io, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    limits::Limits,
    ports::Gid,
    sys::{
        CompletionQueue, QueuePair,
        abi::{self, AhAttr, GlobalRoute, QpAttr},
    },
};

/// A packet is sent again after 4.096 µs × 2^16 = 0.27 s, so a silent path is given up after about 2 s.
const ACK_TIMEOUT: u8 = 16;
/// Soft-RoCE takes 7 to mean for ever.
const RETRIES: u8 = 6;

/// How a port that is up can be reached.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub port: u8,
    pub gid: Gid,
    /// InfiniBand only.
    pub lid: Option<u16>,
    /// It takes only packets that carry GIDs, as a virtual function of an InfiniBand NIC may.
    pub needs_gids: bool,
    pub limits: Limits,
}

/// All that the other end must know of a pair.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: Address,
    number: u32,
    /// Random, so that stray packets of an earlier pair with this number are dropped.
    first_packet: u32,
}

/// A pair that knows nothing of its other end yet.
pub struct Unconnected {
    pair: QueuePair,
    pub endpoint: Endpoint,
}

impl Unconnected {
    /// A pair that issues reads and writes, and serves none.
    pub fn requester(queue: &Arc<CompletionQueue>, address: Address) -> io::Result<Self> {
        Self::new(queue, address, address.limits.depth, 0)
    }

    /// A pair that serves reads and writes, and issues none.
    pub fn responder(queue: &Arc<CompletionQueue>, address: Address) -> io::Result<Self> {
        Self::new(
            queue,
            address,
            1,
            abi::ACCESS_REMOTE_READ | abi::ACCESS_REMOTE_WRITE,
        )
    }

    fn new(
        queue: &Arc<CompletionQueue>,
        address: Address,
        depth: u32,
        qp_access_flags: u32,
    ) -> io::Result<Self> {
        let pair = QueuePair::new(queue, depth)?;
        let init = QpAttr {
            qp_state: abi::QPS_INIT,
            port_num: address.port,
            qp_access_flags,
            ..Default::default()
        };
        pair.advance(
            init,
            abi::QP_PKEY_INDEX | abi::QP_PORT | abi::QP_ACCESS_FLAGS,
        )?;
        Ok(Self {
            endpoint: Endpoint {
                address,
                number: pair.number(),
                first_packet: fastrand::u32(..1 << 24),
            },
            pair,
        })
    }

    pub fn connect(self, peer: &Endpoint) -> io::Result<QueuePair> {
        let Self {
            pair,
            endpoint:
                Endpoint {
                    address,
                    first_packet,
                    ..
                },
        } = self;
        let limits = address.limits.toward(peer.address.limits);
        let attributes = QpAttr {
            path_mtu: limits.mtu,
            dest_qp_num: peer.number,
            rq_psn: peer.first_packet,
            sq_psn: first_packet,
            max_dest_rd_atomic: limits.reads_served,
            max_rd_atomic: limits.reads_issued,
            ah_attr: address_vector(&address, &peer.address),
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            ..Default::default()
        };
        let path = abi::QP_AV | abi::QP_PATH_MTU | abi::QP_DEST_QPN;
        let receiving = abi::QP_RQ_PSN | abi::QP_MAX_DEST_RD_ATOMIC | abi::QP_MIN_RNR_TIMER;
        pair.advance(
            QpAttr {
                qp_state: abi::QPS_RTR,
                ..attributes
            },
            path | receiving,
        )?;
        let retrying = abi::QP_TIMEOUT | abi::QP_RETRY_CNT | abi::QP_RNR_RETRY;
        let sending = abi::QP_SQ_PSN | abi::QP_MAX_QP_RD_ATOMIC;
        pair.advance(
            QpAttr {
                qp_state: abi::QPS_RTS,
                ..attributes
            },
            retrying | sending,
        )?;
        Ok(pair)
    }
}

/// InfiniBand goes by LID within a subnet, unless a port needs GIDs too. RoCE, and routed InfiniBand, go by GID.
fn address_vector(from: &Address, to: &Address) -> AhAttr {
    let by_lid = AhAttr {
        port_num: from.port,
        dlid: to.lid.unwrap_or(0),
        ..Default::default()
    };
    if to.lid.is_some()
        && from.gid.octets()[..8] == to.gid.octets()[..8]
        && !from.needs_gids
        && !to.needs_gids
    {
        return by_lid;
    }
    let grh = GlobalRoute {
        dgid: to.gid.octets(),
        sgid_index: from.gid.index,
        hop_limit: 64,
        ..Default::default()
    };
    AhAttr {
        is_global: 1,
        grh,
        ..by_lid
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::{
        super::ports::{GidKind, tests::gid},
        *,
    };

    pub fn address(kind: GidKind, ip: &str) -> Address {
        let limits = Limits::of(&Default::default(), &Default::default());
        let lid = (kind == GidKind::InfiniBand).then_some(9);
        Address {
            port: 1,
            gid: gid(3, kind, ip),
            lid,
            needs_gids: false,
            limits,
        }
    }

    #[test]
    fn infiniband_adds_gids_if_either_port_needs_them() {
        let plain = address(GidKind::InfiniBand, "fe80::1");
        let needy = Address {
            needs_gids: true,
            ..address(GidKind::InfiniBand, "fe80::2")
        };
        for (from, to) in [(plain, needy), (needy, plain)] {
            let vector = address_vector(&from, &to);
            assert_eq!(
                (vector.is_global, vector.dlid, vector.grh.dgid),
                (1, 9, to.gid.octets())
            );
        }
    }

    #[test]
    fn infiniband_goes_by_lid_and_roce_by_gid() {
        let vector = address_vector(
            &address(GidKind::InfiniBand, "fe80::1"),
            &address(GidKind::InfiniBand, "fe80::2"),
        );
        assert_eq!((vector.is_global, vector.dlid), (0, 9));
        let vector = address_vector(
            &address(GidKind::RoceV2, "192.0.2.1"),
            &address(GidKind::RoceV2, "192.0.2.2"),
        );
        assert_eq!(
            (vector.is_global, vector.dlid, vector.grh.sgid_index),
            (1, 0, 3)
        );
        assert_eq!(vector.grh.dgid[10..], [255, 255, 192, 0, 2, 2]);
    }
}
