//! Measures the operator beside Fleet's agent management and the floor. docs/performance.md has the method.
//!
//! `make bench` runs it in full. `make test` runs it at a tiny size, only to see that it works.

mod agents;
mod floor;
mod meter;
mod mirror;
mod plot;
mod report;
mod stage;
mod workloads;

use std::{env, path::PathBuf, time::Duration};

use bed::Fleet;

use self::{
    floor::Script,
    report::{Contender, Report, Run},
    stage::Stage,
};

const BINARY: &str = env!("CARGO_BIN_EXE_fleet-agent-operator");
const FLEET_VERSION: &str = "v0.16.1";

/// Workloads that share one fresh state.
#[derive(Clone, Copy, PartialEq)]
enum Suite {
    Lifecycle,
    Dead,
    Lean,
    Proxy,
    /// The first half of the lifecycle, for sizes at which the whole takes too long.
    Import,
}

const SUITES: [(&str, Suite); 5] = [
    ("lifecycle", Suite::Lifecycle),
    ("dead", Suite::Dead),
    ("lean", Suite::Lean),
    ("proxy", Suite::Proxy),
    ("import", Suite::Import),
];

pub struct Options {
    sizes: Vec<usize>,
    repeats: usize,
    suites: Vec<Suite>,
    contenders: Vec<Contender>,
    proxied_clusters: usize,
    unrelated_secrets: usize,
    fleet: Option<Fleet>,
    /// How often an agent asks for its credential.
    poll: Duration,
    /// From an agent's registration to its first check-in.
    first_check_in: Duration,
    /// How long a manager must be idle to count as done.
    rest: Duration,
    folder: PathBuf,
}

fn words(variable: &str, default: &str) -> Vec<String> {
    let text = env::var(variable).ok().filter(|text| !text.trim().is_empty());
    text.as_deref().unwrap_or(default).split_whitespace().map(str::to_owned).collect()
}

fn counts(variable: &str, default: &str) -> Result<Vec<usize>, String> {
    let count = |word: &String| word.parse().ok().filter(|count| *count > 0);
    let invalid = || format!("{variable} must hold positive numbers, such as \"{default}\"");
    words(variable, default).iter().map(|word| count(word).ok_or_else(invalid)).collect()
}

/// All of them, unless the variable names some.
fn chosen<T: Copy>(variable: &str, choices: &[(&str, T)]) -> Result<Vec<T>, String> {
    let all = choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(" ");
    let choice = |word: &String| {
        let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
        found.map(|(_, choice)| *choice).ok_or(format!("{variable} names {word}, which is not one of: {all}"))
    };
    words(variable, &all).iter().map(choice).collect()
}

impl Options {
    fn full() -> Result<Self, String> {
        let mut suites = chosen("ONLY", &SUITES)?;
        if suites.contains(&Suite::Lifecycle) {
            suites.retain(|suite| *suite != Suite::Import);
        }
        Ok(Self {
            sizes: counts("CLUSTERS", "100 1000")?,
            repeats: counts("REPEATS", "3")?[0],
            suites,
            contenders: chosen("CONTENDERS", &Contender::ALL.map(|contender| (contender.name(), contender)))?,
            proxied_clusters: 400,
            unrelated_secrets: 5000,
            fleet: env::var_os("FLEET_BIN").map(|_| Fleet::version(FLEET_VERSION)),
            // Both as in Fleet's agent.
            poll: Duration::from_secs(2),
            first_check_in: Duration::from_secs(15),
            rest: Duration::from_secs(5),
            folder: PathBuf::from(env!("CARGO_TARGET_TMPDIR")).with_file_name("bench"),
        })
    }

    fn tiny() -> Self {
        Self {
            sizes: vec![4],
            repeats: 1,
            suites: vec![Suite::Lifecycle, Suite::Dead, Suite::Lean, Suite::Proxy],
            contenders: Contender::ALL.into(),
            proxied_clusters: 2,
            unrelated_secrets: 2,
            fleet: None,
            poll: Duration::from_millis(50),
            first_check_in: Duration::ZERO,
            rest: Duration::from_millis(200),
            folder: bed::scratch_dir("bench"),
        }
    }

    /// The order turns round with each repeat, so that a drifting machine favours nobody.
    fn runs(&self) -> Vec<(Suite, Run)> {
        let mut runs = Vec::new();
        for (repeat, &suite) in (0..self.repeats).flat_map(|repeat| self.suites.iter().map(move |it| (repeat, it))) {
            let mut contenders = vec![Contender::Ours];
            contenders.extend(matches!(suite, Suite::Lifecycle | Suite::Import).then_some(Contender::Floor));
            contenders.extend(self.fleet.as_ref().map(|_| Contender::Fleet));
            contenders.retain(|contender| self.contenders.contains(contender));
            if repeat % 2 == 1 {
                contenders.reverse();
            }
            let sizes = if suite == Suite::Proxy { &[self.proxied_clusters] } else { &self.sizes[..] };
            for &clusters in sizes {
                runs.extend(contenders.iter().map(|&contender| (suite, Run { contender, clusters, repeat })));
            }
        }
        runs
    }
}

fn measure(options: &Options) -> Report {
    let (mut report, mut script, runs) = (Report::new(options.fleet.as_ref()), None, options.runs());
    let mut bed = None;
    for (number, &(suite, run)) in runs.iter().enumerate() {
        println!("run {} of {}: {} with {} clusters", number + 1, runs.len(), run.contender.name(), run.clusters);
        if run.contender == Contender::Floor && script.is_none() {
            script = Some(Script::record(stage::fresh_bed(&mut bed, options), options));
        }
        let mut stage = Stage::new(stage::fresh_bed(&mut bed, options), options, run.contender);
        if suite != Suite::Lean {
            stage.add_unrelated_secrets();
        }
        let results = match (suite, &script) {
            (_, Some(script)) if run.contender == Contender::Floor => vec![script.replay(&mut stage, run.clusters)],
            (Suite::Lifecycle, _) => workloads::lifecycle(&mut stage, run.clusters),
            (Suite::Import, _) => workloads::import_and_restart(&mut stage, run.clusters),
            (Suite::Dead, _) => vec![workloads::import_among_the_dead(&mut stage, run.clusters)],
            (Suite::Lean, _) => vec![workloads::import(&mut stage, run.clusters, workloads::LEAN)],
            (Suite::Proxy, _) => vec![workloads::reconnect(&mut stage, run.clusters)],
        };
        report.add(run, results);
        // After each run, so that a benchmark that is cut short keeps what it has.
        report.write(&options.folder);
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
