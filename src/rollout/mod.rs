//! Pure rules for changes that concern the whole fleet: where each cluster stands, and who goes next.

mod position;
mod turns;

pub use position::{Position, Stage};
pub use turns::{HALTED, Member, decide};
