//! Measures the operator beside Fleet's agent management and the floor. docs/performance.md has the method.
//!
//! `make bench` runs it in full. `make test` runs it at a tiny size, only to see that it works.

mod agents;
mod commands;
mod floor;
mod hardship;
mod meter;
mod mirror;
mod options;
mod plot;
mod report;
mod rotation;
mod stage;
mod upgrades;
mod workloads;

use std::env;

use self::{
    floor::Script,
    options::{Contender, Options, Suite},
    report::Report,
    stage::Stage,
};

fn measure(options: &Options) -> Report {
    let (mut report, mut script, runs) = (Report::new(options.fleet.as_ref()), None, options.runs());
    let mut bed = None;
    for (number, &(suite, run)) in runs.iter().enumerate() {
        println!("run {} of {}: {} with {} clusters", number + 1, runs.len(), run.contender.name(), run.clusters);
        if run.contender == Contender::Floor && script.is_none() {
            script = Some(Script::record(stage::fresh_bed(&mut bed, options), options));
        }
        let mut stage = Stage::new(stage::fresh_bed(&mut bed, options), options, run.contender);
        if ![Suite::Lean, Suite::Render].contains(&suite) {
            stage.add_unrelated_secrets();
        }
        let results = match (suite, &script) {
            (_, Some(script)) if run.contender == Contender::Floor => vec![script.replay(&mut stage, run.clusters)],
            (Suite::Lifecycle, _) => workloads::lifecycle(&mut stage, run.clusters),
            (Suite::Import, _) => workloads::import_and_restart(&mut stage, run.clusters),
            (Suite::Unanswered, _) => vec![workloads::import_without_agents(&mut stage, run.clusters)],
            (Suite::Distant, _) => vec![workloads::import_from_afar(&mut stage, run.clusters)],
            (Suite::Checks, _) => vec![workloads::regular_checks(&mut stage, run.clusters)],
            (Suite::Render, _) => vec![commands::render(&stage, run.clusters)],
            (Suite::Dead, _) => vec![workloads::import_among_the_dead(&mut stage, run.clusters)],
            (Suite::Lean, _) => vec![workloads::import(&mut stage, run.clusters, workloads::LEAN)],
            (Suite::Slow, _) => vec![hardship::import_beside_slow(&mut stage, run.clusters)],
            (Suite::Hanging, _) => vec![hardship::import_beside_hanging(&mut stage, run.clusters)],
            (Suite::Large, _) => vec![hardship::start_with_large_registrations(&mut stage, run.clusters)],
            (Suite::Rotation, _) => vec![rotation::rotate_all(&mut stage, run.clusters)],
            (Suite::Proxy, _) => vec![workloads::reconnect(&mut stage, run.clusters)],
        };
        report.add(run, results);
        // After each run, so that a benchmark that is cut short keeps what it has.
        report.write(&options.folder, plot::svg(&report));
    }
    report
}

fn main() -> Result<(), String> {
    let is_full = env::args().any(|argument| argument == "--bench");
    let options = if is_full { Options::full()? } else { Options::tiny() };
    if options.runs().is_empty() {
        return Err("CONTENDERS leaves nothing to run. Fleet needs FLEET_BIN, and the floor a plain import.".to_owned());
    }
    let report = measure(&options);
    if is_full {
        println!("\n{}\nThe table, JSON and plot are in {}.", report.table(), options.folder.display());
    }
    match report.left_unfinished(Contender::Ours).as_slice() {
        [] => Ok(()),
        workloads => Err(format!("the operator did not finish: {workloads:?}")),
    }
}
