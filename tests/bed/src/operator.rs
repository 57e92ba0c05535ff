//! The built operator, as a running process.

use std::{
    ops::{Deref, DerefMut},
    process::Command,
};

use crate::{Api, Process, free_port, until};

/// Dropping it is a crash: it gets SIGKILL.
pub struct Operator {
    process: Process,
    pub http: Api,
}

impl Deref for Operator {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Operator {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

fn sum(metrics: &str, series: &str) -> f64 {
    let (name, labels) = series.split_once(' ').unwrap_or((series, ""));
    let sample = |line: &str| {
        let rest = line
            .strip_prefix("fleet_agent_operator_")?
            .strip_prefix(name)
            .filter(|rest| rest.starts_with(['{', ' ']))?;
        let has = |(label, value)| rest.contains(&format!("{label}=\"{value}\""));
        labels
            .split(' ')
            .filter_map(|pair| pair.split_once('='))
            .all(has)
            .then_some(rest.rsplit(' ').next()?.parse::<f64>().ok()?)
    };
    metrics.lines().filter_map(sample).sum()
}

impl Operator {
    /// Returns once it listens, which is before it leads.
    pub fn start(mut command: Command) -> Self {
        let address = format!("127.0.0.1:{}", free_port());
        let mut process = Process::start("operator", command.env("OPERATOR_LISTEN", &address));
        let http = Api::plain(&format!("http://{address}"));
        until("the operator listens", || {
            process.assert_running();
            http.text("/healthz").is_ok()
        });
        Self { process, http }
    }

    pub fn metrics(&self) -> String {
        self.http.text("/metrics").unwrap()
    }

    /// The sum of a metric, named without its prefix and narrowed by labels: `changes_total kind=Rollout`.
    pub fn metric(&self, series: &str) -> f64 {
        sum(&self.metrics(), series)
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        until(&format!("the operator logs {text:?}"), || self.log().contains(text));
    }

    /// Waits until it has started, and several looks in a row find it with nothing to do.
    #[track_caller]
    pub fn settle(&self) {
        self.wait_for_log("started");
        let is_idle = |_| {
            // Close together, so that they fit between two rounds of a short repair interval.
            std::thread::sleep(std::time::Duration::from_millis(15));
            let metrics = self.metrics();
            sum(&metrics, "queue_depth") + sum(&metrics, "running_reconciles") == 0.0
        };
        until("the operator is idle", || (0..4).all(is_idle));
    }

    /// Makes an edit that should change no agent, and waits until that many have been found not to need one.
    #[track_caller]
    pub fn shrugs_off<T>(&self, agents: usize, edit: impl FnOnce() -> T) {
        self.settle();
        let before = self.metric("changes_avoided_total");
        edit();
        until("the edit is found to change nothing", || self.metric("changes_avoided_total") >= before + agents as f64);
        self.settle();
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        let log = self.log();
        if std::thread::panicking() {
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("--- the end of the operator's log\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
        } else {
            assert!(!log.contains("panicked"), "the operator panicked:\n{log}");
        }
    }
}
