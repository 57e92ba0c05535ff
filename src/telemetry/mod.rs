//! What the operator tells the outside: metrics, Events, logs and its own health.

pub mod census;
pub mod events;
pub mod health;
pub mod logs;
pub mod metrics;

#[derive(Default)]
pub struct Telemetry {
    pub metrics: metrics::Metrics,
    pub readiness: health::ReadinessFlag,
}
