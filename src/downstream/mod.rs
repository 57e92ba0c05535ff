//! Reaching a downstream cluster, and reading its agent.

mod exec;
pub mod kubeconfig;
pub mod observe;
pub mod trouble;
