//! Builds the agent's objects from its settings, for the downstream cluster and the Bundle alike.

mod objects;
pub mod patch;
pub mod places;
pub mod workload;

pub use objects::*;
