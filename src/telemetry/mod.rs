//! What the operator tells the outside: metrics, Events, logs and probes.

pub mod census;
pub mod events;
pub mod logs;
pub mod metrics;
pub mod probes;

pub use probes::Telemetry;
