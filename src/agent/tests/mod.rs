//! Tests of the pure steps together, against a simulated cluster.

mod checks;
mod cluster_status;
mod golden;
mod holds;
mod interims;
mod planning;
mod properties;
mod safety;
pub mod simulation;
