//! The pure core: `resolve` chooses the settings, `render` builds the objects, `plan` decides the change.
//!
//! The controller and every command go through these same steps. Nothing else compares.

pub mod bundle;
pub mod compare;
pub mod describe;
pub mod endpoint;
pub mod hand_back;
pub mod health;
pub mod observed;
pub mod pacing;
pub mod plan;
pub mod render;
pub mod report;
pub mod resolve;
pub mod settings;
pub mod state;
pub mod status;

#[cfg(test)]
mod tests;
