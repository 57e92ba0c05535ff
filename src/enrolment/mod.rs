//! Pure rules for tokens and registrations: who gets a credential, what it allows, and when it ends.

pub mod admission;
pub mod objects;
pub mod retirement;
