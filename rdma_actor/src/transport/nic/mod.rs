//! What any library for RDMA NICs needs, whatever its API.
