//! Talking to Kubernetes, with no knowledge of agents: kubeconfigs, clients and their layers, caches and Leases.

pub mod cache;
mod client;
mod error;
mod inspection;
pub mod kubeconfig;
mod layers;
mod lean;
pub mod lease;
pub mod slots;
mod transport;
mod watch;

pub use client::{Client, Readable, Selector};
pub use error::{Fault, Refusal, RequestError};
pub use layers::WriteFence;
pub use transport::{Transport, certificates, raise_file_limit};

/// The parsers that only [`crate::parser_checks`] calls from outside.
#[cfg(any(test, fuzzing))]
pub mod fuzzed {
    pub use super::{
        layers::reply::answer,
        lean::Lean,
        transport::{
            proxy::Proxy,
            verifier::{Roots, Verifier},
        },
    };
}
