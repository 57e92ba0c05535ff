//! Every metric. The names are public, and every label takes values from a fixed set.

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::census::Census;

type Labels<const N: usize> = [(&'static str, &'static str); N];

pub struct Metrics {
    registry: Registry,
    changes: Family<Labels<2>, Counter>,
    avoided: Family<Labels<1>, Counter>,
    errors: Family<Labels<1>, Counter>,
    registrations: Family<Labels<1>, Counter>,
    queue_depth: Family<Labels<1>, Gauge>,
    running: Family<Labels<1>, Gauge>,
    reconcile_duration: Family<Labels<1>, Histogram>,
    pub downstream_duration: Histogram,
    pub leader: Gauge,
    pub observing: Gauge,
    pub fleet_holds_lease: Gauge,
    pub handed_back: Gauge,
    pub census: Census,
}

/// From 1 ms to 16 s, just past a request's deadline.
fn latency() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 4.0, 8))
}

impl Default for Metrics {
    fn default() -> Self {
        let mut metrics = Self {
            registry: Registry::default(),
            changes: Family::default(),
            avoided: Family::default(),
            errors: Family::default(),
            registrations: Family::default(),
            queue_depth: Family::default(),
            running: Family::default(),
            reconcile_duration: Family::new_with_constructor(latency),
            downstream_duration: latency(),
            leader: Gauge::default(),
            observing: Gauge::default(),
            fleet_holds_lease: Gauge::default(),
            handed_back: Gauge::default(),
            census: Census::default(),
        };
        let build = Family::<Labels<1>, Gauge>::default();
        build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);

        let mut r = Registry::with_prefix("fleet_agent_operator");
        r.register("build_info", "The operator's version", build);
        r.register("changes", "Changes made to agents, by their first reason", metrics.changes.clone());
        r.register("changes_avoided", "Edits and restarts that changed no agent", metrics.avoided.clone());
        r.register("errors", "Failed attempts", metrics.errors.clone());
        r.register("registrations", "Registration requests handled", metrics.registrations.clone());
        r.register("queue_depth", "Objects waiting to be reconciled", metrics.queue_depth.clone());
        r.register("running_reconciles", "Reconciles in progress", metrics.running.clone());
        r.register("reconcile_duration_seconds", "Time per reconcile", metrics.reconcile_duration.clone());
        r.register(
            "downstream_request_duration_seconds",
            "Time per request to a cluster",
            metrics.downstream_duration.clone(),
        );
        r.register("leader", "1 if this replica may write", metrics.leader.clone());
        r.register("observing", "1 if this replica runs with --observe", metrics.observing.clone());
        r.register(
            "fleet_holds_lease",
            "1 if Fleet's own container manages the agents",
            metrics.fleet_holds_lease.clone(),
        );
        r.register(
            "handed_back",
            "1 if the agents are left to a Fleet of an unknown version",
            metrics.handed_back.clone(),
        );
        r.register_collector(Box::new(metrics.census.clone()));
        metrics.registry = r;
        metrics
    }
}

impl Metrics {
    pub fn encode(&self) -> String {
        let mut text = String::new();
        let _ = encode(&mut text, &self.registry);
        text
    }

    pub fn count_change(&self, kind: &'static str, reason: &'static str) {
        self.changes.get_or_create(&[("kind", kind), ("reason", reason)]).inc();
    }

    pub fn count_avoided(&self, trigger: &'static str) {
        self.avoided.get_or_create(&[("trigger", trigger)]).inc();
    }

    pub fn count_error(&self, class: &'static str) {
        self.errors.get_or_create(&[("class", class)]).inc();
    }

    pub fn count_registration(&self, result: &'static str) {
        self.registrations.get_or_create(&[("result", result)]).inc();
    }

    pub fn queue(&self, controller: &'static str) -> QueueMetrics {
        let labels = [("controller", controller)];
        let depth = self.queue_depth.get_or_create(&labels).clone();
        let running = self.running.get_or_create(&labels).clone();
        depth.set(0);
        running.set(0);
        QueueMetrics {
            depth,
            running,
            duration: self.reconcile_duration.get_or_create(&labels).clone(),
            errors: self.errors.clone(),
        }
    }
}

pub struct QueueMetrics {
    pub depth: Gauge,
    pub running: Gauge,
    pub duration: Histogram,
    errors: Family<Labels<1>, Counter>,
}

impl QueueMetrics {
    pub fn count_error(&self, class: &'static str) {
        self.errors.get_or_create(&[("class", class)]).inc();
    }
}
