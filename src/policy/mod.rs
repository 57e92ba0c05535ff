//! Pure: what AgentPolicies say, once they are checked, and which of them apply to a Cluster.

pub mod pod_template;
mod rules;
mod set;
pub mod strategic_merge;
pub mod window;

pub use rules::{Pace, Policy, Rules};
pub use set::PolicySet;
