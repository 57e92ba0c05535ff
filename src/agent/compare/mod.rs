//! What counts as a difference between an object as we want it and a live one.

pub mod normalise;
mod owned;
pub mod template;

pub use owned::{admitted_digest, converge, differs};
