//! Tests of resolve, render and plan together, against a simulated cluster.

mod golden;
mod planning;
mod properties;
mod safety;
pub mod simulation;
