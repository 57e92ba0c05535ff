//! The pure core: `resolve` chooses the settings, `render` builds the objects, `plan` decides the change.
//!
//! The controller and every command go through these same steps. Nothing else compares.

pub mod admitted;
pub mod bundle;
pub mod compare;
pub mod describe;
pub mod endpoint;
pub mod hand_back;
pub mod health;
pub mod kubeconfig_rules;
pub mod observed;
pub mod ownership;
pub mod pacing;
pub mod plan;
pub mod probe_pod;
pub mod rancher;
pub mod render;
pub mod report;
pub mod resolve;
pub mod settings;
pub mod state;
pub mod status;
pub mod unknown_version;

#[cfg(test)]
mod tests;
