//! The Kubernetes objects that we read and write: Fleet's kinds, cut down to the fields we use, and ours.

pub mod agent_policy;
pub mod bundle;
pub mod cluster;
#[cfg(test)]
mod crds;
pub mod fleet_agent;
mod identity;
mod kind;
pub mod member;
pub mod pool;
mod raw;
pub mod registration;
pub mod secret;
pub mod token;
mod write;

pub use identity::{Key, ObjectId};
pub use kind::Kind;
pub use raw::{RawObject, Watched};
pub use write::{Propagation, Write};

/// Our name, as a field manager, in Leases and in Events.
pub const OPERATOR: &str = "fleet-agent-operator";
/// Why a token or a registration is stuck, as their status has no room for it. It also keeps a
/// restart from repeating the Event.
pub const TROUBLE_ANNOTATION: &str = "fleet-agent-operator.io/trouble";
