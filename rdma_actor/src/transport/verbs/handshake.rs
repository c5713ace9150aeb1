//! Brings a queue pair from new to connected.
//!
//! Each end makes an [`Unconnected`] queue pair, and sends its [`Endpoint`] to the other. With the
//! other's endpoint, it moves its own through the states that the standard requires: from
//! *initialised* to *ready to receive*, and then to *ready to send*.

use std::{io, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    address::Address,
    sys::{
        CompletionQueue, QueuePair,
        abi::{self, QpAttr},
    },
};

/// A packet is sent again after 4.096 µs × 2^16 = 0.27 s. With the retries, a silent path is given
/// up after about 2 s.
const ACK_TIMEOUT: u8 = 16;
/// The field goes up to 7, but Soft-RoCE takes that to mean for ever.
const RETRIES: u8 = 6;

/// All that the other end must know about a queue pair.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    address: Address,
    number: u32,
    /// The sequence number of its first packet. It is random, so that stray packets of an earlier
    /// queue pair with the same number are dropped.
    first_packet: u32,
}

/// A queue pair that knows nothing about its other end yet.
pub struct Unconnected {
    queue_pair: QueuePair,
    pub endpoint: Endpoint,
}

impl Unconnected {
    /// A queue pair that issues reads and writes, and serves none.
    pub fn requester(completions: &Arc<CompletionQueue>, address: Address) -> io::Result<Self> {
        Self::new(completions, address, address.limits.depth, 0)
    }

    /// A queue pair that serves reads and writes, and issues none.
    pub fn responder(completions: &Arc<CompletionQueue>, address: Address) -> io::Result<Self> {
        let access = abi::ACCESS_REMOTE_READ | abi::ACCESS_REMOTE_WRITE;
        Self::new(completions, address, 1, access)
    }

    fn new(
        completions: &Arc<CompletionQueue>,
        address: Address,
        depth: u32,
        access: u32,
    ) -> io::Result<Self> {
        let queue_pair = QueuePair::new(completions, depth)?;

        let attributes = QpAttr {
            port_num: address.port,
            qp_access_flags: access,
            ..Default::default()
        };
        let mask = abi::QP_PKEY_INDEX | abi::QP_PORT | abi::QP_ACCESS_FLAGS;
        queue_pair.move_to(abi::QPS_INIT, attributes, mask)?;

        let endpoint = Endpoint {
            address,
            number: queue_pair.number(),
            first_packet: fastrand::u32(..1 << 24),
        };
        Ok(Self {
            queue_pair,
            endpoint,
        })
    }

    /// Connects it to the queue pair at `peer`.
    pub fn connect(self, peer: &Endpoint) -> io::Result<QueuePair> {
        let address = self.endpoint.address;
        let limits = address.limits.toward(peer.address.limits);
        let attributes = QpAttr {
            path_mtu: limits.mtu,
            dest_qp_num: peer.number,
            rq_psn: peer.first_packet,
            sq_psn: self.endpoint.first_packet,
            max_dest_rd_atomic: limits.reads_served,
            max_rd_atomic: limits.reads_issued,
            ah_attr: address.vector_to(&peer.address),
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            ..Default::default()
        };

        // Each state takes its own part of the attributes.
        let queue_pair = self.queue_pair;
        let path = abi::QP_AV | abi::QP_PATH_MTU | abi::QP_DEST_QPN;
        let receiving = abi::QP_RQ_PSN | abi::QP_MAX_DEST_RD_ATOMIC | abi::QP_MIN_RNR_TIMER;
        queue_pair.move_to(abi::QPS_RTR, attributes, path | receiving)?;

        let retrying = abi::QP_TIMEOUT | abi::QP_RETRY_CNT | abi::QP_RNR_RETRY;
        let sending = abi::QP_SQ_PSN | abi::QP_MAX_QP_RD_ATOMIC;
        queue_pair.move_to(abi::QPS_RTS, attributes, retrying | sending)?;

        Ok(queue_pair)
    }
}
