//! What a workload cost: time, the manager's CPU and memory, and its requests by the audit logs.

use std::{collections::BTreeMap, time::Instant};

use bed::{Audit, Bed, Process};

pub const SECONDS: &str = "seconds";
pub const CPU: &str = "CPU seconds";
pub const PEAK: &str = "peak MiB";
pub const REQUESTS: &str = "requests";
pub const WRITES: &str = "writes";
/// Is 1 if the time ran out. The other figures are then the cost so far.
pub const UNFINISHED: &str = "unfinished";

/// One workload's figures. Those whose name has a colon are detail, which only the JSON holds.
pub struct Outcome {
    pub workload: &'static str,
    pub figures: BTreeMap<String, f64>,
}

impl Outcome {
    pub fn add(&mut self, figure: &str, amount: f64) {
        *self.figures.entry(figure.to_owned()).or_default() += amount;
    }

    pub fn get(&self, figure: &str) -> f64 {
        self.figures.get(figure).copied().unwrap_or_default()
    }
}

pub struct Meter {
    started: Instant,
    cpu_seconds: f64,
    audits: [(&'static str, Audit); 2],
}

impl Meter {
    /// `manager` is `None` if it is about to start.
    pub fn start(bed: &Bed, manager: Option<&Process>) -> Self {
        manager.inspect(|manager| manager.forget_peak_memory());
        Self {
            cpu_seconds: manager.map_or(0.0, Process::cpu_seconds),
            audits: [("management", bed.management.audit()), ("downstream", bed.downstream.audit())],
            started: Instant::now(),
        }
    }

    /// The time counts until `ended`, and all else until now.
    pub fn finish(&self, workload: &'static str, manager: Option<&Process>, ended: Option<Instant>) -> Outcome {
        let mut outcome = Outcome { workload, figures: [REQUESTS, WRITES].map(|name| (name.to_owned(), 0.0)).into() };
        outcome.add(SECONDS, ended.unwrap_or_else(Instant::now).duration_since(self.started).as_secs_f64());
        if ended.is_none() {
            outcome.add(UNFINISHED, 1.0);
        }
        if let Some(manager) = manager {
            outcome.add(CPU, manager.cpu_seconds() - self.cpu_seconds);
            outcome.add(PEAK, manager.memory_mib("VmHWM"));
            outcome.add("idle MiB", manager.memory_mib("VmRSS"));
        }
        for (side, audit) in &self.audits {
            for request in audit.all().iter().filter(|request| request.resource != "leases") {
                outcome.add(REQUESTS, 1.0);
                outcome.add(WRITES, request.is_write().into());
                outcome.add(&format!("{REQUESTS} to {}", request.verb), 1.0);
                outcome.add(&format!("{side}: all"), 1.0);
                outcome.add(&format!("{side}: {} {}", request.verb, request.resource), 1.0);
            }
        }
        outcome
    }
}
