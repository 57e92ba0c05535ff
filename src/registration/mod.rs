//! Pure rules for how clusters join: who gets a credential, what it allows, and when it ends.

pub mod admission;
pub mod local;
pub mod objects;
pub mod retirement;
