//! Sockets and TLS, for client and broker connections alike.

pub(crate) mod loop_detection;
pub(crate) mod socket;
pub(crate) mod stream;
pub(crate) mod tls;
