//! Lets unmodified actix actors talk across processes and hosts.
