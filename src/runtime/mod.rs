//! Machinery that knows nothing about agents: the client, caches, work queues and Leases.

pub mod backoff;
pub mod cache;
pub mod client;
pub mod error;
pub mod leadership;
pub mod lease;
pub mod queue;
