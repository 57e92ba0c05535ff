//! Pure rules for what Bundles can do to an agent that we cannot reach: replace its credential, and remove it.
//!
//! At its start an agent tests Secret `fleet-agent`, and registers from `fleet-agent-bootstrap` if that fails. So a
//! rotation and a move are both a *swap*: ship a new credential and a way back, and restart the agent.
//!
//! A swap exists for as long as the ClusterRegistrationToken that is its way back. That token is made first and
//! deleted last, and holds the swap's record.

pub mod charts;
pub mod machine;
pub mod objects;
pub mod releases;
pub mod removal;
