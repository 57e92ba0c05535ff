//! Installs, registers and updates Rancher Fleet's agents. The product is the binary: this library
//! has no public API but its entry point.

mod absences;
mod agent;
mod api;
mod cli;
mod controllers;
mod digest;
mod fleet;
mod json;
mod kubernetes;
mod limits;
#[cfg(any(test, fuzzing))]
pub mod parser_checks;
mod policy;
mod problem;
mod registration;
mod rollout;
mod swap;
mod telemetry;
#[cfg(test)]
mod testing;
mod time;
mod yaml;

pub use cli::main;
