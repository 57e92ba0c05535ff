//! Talking to Kubernetes, with no knowledge of agents: kubeconfigs, clients and their layers, caches and Leases.

pub mod cache;
mod client;
mod error;
mod exec;
pub mod kubeconfig;
mod layers;
mod lean;
pub mod lease;
pub mod slots;

pub use client::{Client, Readable, Selector, connect};
pub use error::{Refusal, RequestError, root_cause};
pub use layers::WriteFence;
