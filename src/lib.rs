//! Installs, registers and updates Rancher Fleet's agents. The product is the binary: this library
//! has no public API but its entry point.

mod agent;
mod api;
mod cli;
mod controllers;
mod digest;
mod downstream;
mod enrolment;
mod fleet;
mod json;
mod limits;
#[cfg(any(test, fuzzing))]
pub mod parser_checks;
mod problem;
mod runtime;
mod telemetry;
#[cfg(test)]
mod testing;
mod yaml;

pub use cli::main;
