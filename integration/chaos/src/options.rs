//! The command line.

use clap::Parser;

/// Runs workers under faults, and checks their history. It stops at the first violations.
#[derive(Clone, Parser)]
pub struct Options {
    /// Fixes the faults and the workers' settings.
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// How many faults to cause among the workers.
    #[arg(long, default_value_t = 14)]
    pub faults: usize,
    /// How many to cause afterwards, among a store, a trainer and generators that are separate
    /// programs. The default is a fifth of --faults, and at least one of each kind. With --guest
    /// or --soak it is none.
    #[arg(long, value_name = "FAULTS")]
    job_faults: Option<usize>,
    /// Also partition workers and reset their connections, in a network namespace. It needs root
    /// and nftables.
    #[arg(long)]
    pub network: bool,
    /// Use verbs too, and break the links. It works only under integration/softroce/with-softroce.
    #[arg(long, conflicts_with = "network")]
    pub guest: bool,
    /// Encrypt every connection, as between hosts.
    #[arg(long)]
    pub tls: bool,
    /// The transport lists that workers take in turn, with spaces between. Any two must share a
    /// transport.
    #[arg(long, value_name = "LISTS")]
    pub transports: Option<String>,
    /// The workers' liveness limit. One fault in a hundred lasts this long.
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    pub liveness: u64,
    /// In place of a number of faults, go on for this long, and fail unless resources stay flat.
    #[arg(long, value_name = "MINUTES", conflicts_with = "faults")]
    pub soak: Option<u32>,
}

impl Options {
    /// How many faults jobs get in all, if there are this many `kinds`.
    pub fn job_faults(&self, kinds: usize) -> usize {
        match self.job_faults {
            Some(faults) => faults,
            None if self.guest || self.soak.is_some() => 0,
            None => kinds.max(self.faults / 5),
        }
    }

    /// The values of `ACTIX_RDMA_TRANSPORTS` that new workers get in turn.
    pub fn transport_lists(&self) -> Vec<&str> {
        let lists = match &self.transports {
            Some(lists) => lists,
            None if self.guest => "loopback,shm,verbs,tcp verbs,tcp shm,tcp,verbs verbs",
            None => "loopback,shm,tcp shm,tcp tcp",
        };
        lists.split(' ').collect()
    }
}
