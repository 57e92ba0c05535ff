//! The pure steps of a reconcile: `resolve`, `render`, `diff`, `gate`, `plan` and `report`.
//!
//! The controller and every command go through these same steps. Nothing else compares.

pub mod age;
pub mod agent_state;
pub mod bundle;
pub mod check;
pub mod cluster_status;
pub mod compare;
pub mod describe;
pub mod diff;
pub mod editors;
pub mod endpoint;
pub mod field;
pub mod gate;
pub mod given;
pub mod glance;
pub mod hand_back;
pub mod health;
pub mod inputs;
pub mod installation;
pub mod interim;
pub mod kubeconfig_rules;
pub mod new_image;
pub mod ownership;
pub mod plan;
pub mod previous;
pub mod probe_pod;
pub mod rancher;
pub mod render;
pub mod report;
pub mod resolve;
pub mod settings;
pub mod snapshot;
pub mod state;
pub mod story;
pub mod swapping;
pub mod unknown_version;
pub mod workload;

#[cfg(test)]
pub mod tests;
