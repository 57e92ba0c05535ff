//! What to run: sizes, suites and contenders, from the environment.

use std::{collections::BTreeSet, env, path::PathBuf, time::Duration};

use bed::Fleet;

const BINARY: &str = env!("CARGO_BIN_EXE_fleet-agent-operator");
pub const FLEET_VERSION: &str = "v0.16.1";

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Ours,
    Fleet,
    Floor,
}

impl Contender {
    pub const ALL: [Self; 3] = [Self::Ours, Self::Fleet, Self::Floor];

    pub fn name(self) -> &'static str {
        ["operator", "Fleet", "floor"][self as usize]
    }
}

#[derive(Clone, Copy)]
pub struct Run {
    pub contender: Contender,
    pub clusters: usize,
    pub repeat: usize,
}

/// Workloads that share one fresh state.
#[derive(Clone, Copy, PartialEq)]
pub enum Suite {
    Lifecycle,
    Unanswered,
    Distant,
    Checks,
    Dead,
    Lean,
    Proxy,
    Slow,
    Hanging,
    Large,
    Rotation,
    Render,
    /// The first half of the lifecycle, for sizes at which the whole takes too long.
    Import,
}

impl Suite {
    fn is_for_fleet(self) -> bool {
        ![Self::Distant, Self::Checks, Self::Rotation, Self::Render].contains(&self)
    }
}

const SUITES: [(&str, Suite); 13] = [
    ("lifecycle", Suite::Lifecycle),
    ("unanswered", Suite::Unanswered),
    ("distant", Suite::Distant),
    ("checks", Suite::Checks),
    ("dead", Suite::Dead),
    ("lean", Suite::Lean),
    ("proxy", Suite::Proxy),
    ("slow", Suite::Slow),
    ("hanging", Suite::Hanging),
    ("large", Suite::Large),
    ("rotation", Suite::Rotation),
    ("render", Suite::Render),
    ("import", Suite::Import),
];

pub struct Options {
    /// The operator.
    pub binary: PathBuf,
    pub sizes: Vec<usize>,
    pub repeats: usize,
    pub suites: Vec<Suite>,
    pub contenders: Vec<Contender>,
    /// The largest size, also for a suite that has its own.
    pub cap: usize,
    pub unrelated_secrets: usize,
    pub fleet: Option<Fleet>,
    /// How often an agent asks for its credential.
    pub poll: Duration,
    /// From an agent's registration to its first check-in.
    pub first_check_in: Duration,
    /// How long a manager must be idle to count as done.
    pub rest: Duration,
    /// How long the requests that follow an image change are still counted.
    pub aftermath: Duration,
    pub folder: PathBuf,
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
    pub fn full() -> Result<Self, String> {
        let mut suites = chosen("ONLY", &SUITES)?;
        if suites.contains(&Suite::Lifecycle) {
            suites.retain(|suite| *suite != Suite::Import);
        }
        Ok(Self {
            binary: env::var_os("OPERATOR_BIN").unwrap_or(BINARY.into()).into(),
            sizes: counts("CLUSTERS", "100 1000")?,
            repeats: counts("REPEATS", "3")?[0],
            suites,
            contenders: chosen("CONTENDERS", &Contender::ALL.map(|contender| (contender.name(), contender)))?,
            cap: usize::MAX,
            unrelated_secrets: 5000,
            fleet: env::var_os("FLEET_BIN").map(|_| Fleet::version(FLEET_VERSION)),
            // Both as in Fleet's agent.
            poll: Duration::from_secs(2),
            first_check_in: Duration::from_secs(15),
            rest: Duration::from_secs(5),
            aftermath: Duration::from_secs(45),
            folder: PathBuf::from(env!("CARGO_TARGET_TMPDIR")).with_file_name("bench"),
        })
    }

    pub fn tiny() -> Self {
        Self {
            binary: BINARY.into(),
            sizes: vec![3],
            repeats: 1,
            suites: SUITES.into_iter().map(|(_, suite)| suite).filter(|suite| *suite != Suite::Import).collect(),
            contenders: Contender::ALL.into(),
            cap: 3,
            unrelated_secrets: 2,
            fleet: None,
            poll: Duration::from_millis(50),
            first_check_in: Duration::ZERO,
            rest: Duration::from_millis(200),
            aftermath: Duration::ZERO,
            folder: bed::scratch_dir("bench"),
        }
    }

    /// The order turns round with each repeat, so that a drifting machine favours nobody.
    pub fn runs(&self) -> Vec<(Suite, Run)> {
        let mut runs = Vec::new();
        for (repeat, &suite) in (0..self.repeats).flat_map(|repeat| self.suites.iter().map(move |it| (repeat, it))) {
            let mut contenders = vec![Contender::Ours];
            contenders.extend(matches!(suite, Suite::Lifecycle | Suite::Import).then_some(Contender::Floor));
            contenders.extend(self.fleet.as_ref().filter(|_| suite.is_for_fleet()).map(|_| Contender::Fleet));
            contenders.retain(|contender| self.contenders.contains(contender));
            if repeat % 2 == 1 {
                contenders.reverse();
            }
            let sizes = match suite {
                Suite::Proxy => &[400][..],
                // A check costs the same at any size.
                Suite::Checks => &[100],
                Suite::Slow => &[64],
                Suite::Hanging => &[600],
                Suite::Large => &[200],
                Suite::Render => &[500, 5000],
                _ => &self.sizes,
            };
            for clusters in sizes.iter().map(|size| self.cap.min(*size)).collect::<BTreeSet<_>>() {
                runs.extend(contenders.iter().map(|&contender| (suite, Run { contender, clusters, repeat })));
            }
        }
        runs
    }
}
