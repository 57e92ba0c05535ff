//! Crashes, faults, stale reads and hostile input. `make test` runs a sample, and `make soak` all.

mod churn;
mod crashes;
mod histories;
mod limits;
mod model;
mod replicas;
mod rig;
mod stale_views;
mod swap_crashes;
mod tenants;
mod transitions;

/// A number that `make soak` raises.
fn scale(variable: &str, sample: u64) -> u64 {
    std::env::var(variable).map_or(sample, |text| text.parse().unwrap_or_else(|_| panic!("{variable} is not a number")))
}
