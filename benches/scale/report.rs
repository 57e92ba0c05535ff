//! The results, as JSON and as tables. Ratios are taken within one repeat, and only then summed up.

use std::{collections::BTreeSet, fs, path::Path};

use bed::Fleet;
use serde_json::{Value, json};

use crate::{
    meter::{CPU, Outcome, PEAK, REQUESTS, SECONDS, UNFINISHED, WRITES},
    options::{Contender, Run},
    workloads::{CHECKS, DAILY, DEAD, DISTANT, EACH, IMPORT, NEW_IMAGE, ONE_CHANGE, P99, RESTART, UNANSWERED},
};

/// A contender, a workload and a figure.
pub type Measure<'a> = (Contender, &'a str, &'a str);

/// A workload and figure of ours, what it is divided by, and the most that it should be.
type Target = (&'static str, &'static str, Option<(Contender, &'static str)>, f64);

const TARGETS: [Target; 19] = [
    (IMPORT, PEAK, None, 128.0),
    (IMPORT, PEAK, Some((Contender::Fleet, IMPORT)), 0.1),
    (IMPORT, CPU, Some((Contender::Fleet, IMPORT)), 0.2),
    (IMPORT, SECONDS, Some((Contender::Fleet, IMPORT)), 0.33),
    (IMPORT, SECONDS, Some((Contender::Floor, IMPORT)), 1.5),
    (IMPORT, REQUESTS, Some((Contender::Fleet, IMPORT)), 0.5),
    (UNANSWERED, PEAK, Some((Contender::Fleet, UNANSWERED)), 0.1),
    (UNANSWERED, CPU, Some((Contender::Fleet, UNANSWERED)), 0.2),
    (UNANSWERED, SECONDS, Some((Contender::Fleet, UNANSWERED)), 0.33),
    (UNANSWERED, REQUESTS, Some((Contender::Fleet, UNANSWERED)), 0.5),
    (DISTANT, SECONDS, Some((Contender::Ours, IMPORT)), 1.2),
    (RESTART, WRITES, None, 0.0),
    (RESTART, EACH, None, 1.1),
    (RESTART, REQUESTS, Some((Contender::Fleet, RESTART)), 1.0),
    (NEW_IMAGE, EACH, None, 12.0),
    (NEW_IMAGE, SECONDS, Some((Contender::Fleet, NEW_IMAGE)), 1.0),
    (CHECKS, DAILY, None, 800.0),
    (ONE_CHANGE, P99, None, 1.0),
    (DEAD, SECONDS, Some((Contender::Ours, IMPORT)), 1.2),
];

/// One figure over the repeats, sorted and never empty.
pub struct Spread(Vec<f64>);

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        (!values.is_empty()).then_some(Self(values))
    }

    pub fn median(&self) -> f64 {
        self.0[(self.0.len() - 1) / 2].midpoint(self.0[self.0.len() / 2])
    }

    pub fn text(&self) -> String {
        match [self.0[0], self.0[self.0.len() - 1]].map(rounded) {
            [least, most] if least == most => least,
            [least, most] => format!("{} ({least}–{most})", rounded(self.median())),
        }
    }
}

fn rounded(value: f64) -> String {
    let decimals = if value.fract() == 0.0 || value >= 100.0 { 0 } else { 2 - usize::from(value >= 10.0) };
    format!("{value:.decimals$}")
}

fn row<T: AsRef<str>>(cells: impl IntoIterator<Item = T>) -> String {
    cells.into_iter().map(|cell| format!("| {} ", cell.as_ref())).collect::<String>() + "|\n"
}

fn head(titles: &[&str]) -> String {
    row(titles) + &row(titles.iter().map(|_| "---"))
}

pub struct Report {
    setting: Value,
    results: Vec<(Run, Outcome)>,
}

impl Report {
    pub fn new(fleet: Option<&Fleet>) -> Self {
        let fact = |file: &str, name: &str| {
            let text = fs::read_to_string(file).ok()?;
            Some(text.lines().find(|line| line.starts_with(name))?.split_once(':')?.1.trim().to_owned())
        };
        let kubernetes = bed::tool("kube-apiserver").arg("--version").output().unwrap().stdout;
        let setting = json!({
            "processor": fact("/proc/cpuinfo", "model name"),
            "cores": std::thread::available_parallelism().map_or(1, usize::from),
            "memory": fact("/proc/meminfo", "MemTotal"),
            "kubernetes": String::from_utf8_lossy(&kubernetes).trim(),
            "operator": env!("CARGO_PKG_VERSION"),
            "fleet": fleet.map(|fleet| &fleet.version),
        });
        Self { setting, results: Vec::new() }
    }

    pub fn add(&mut self, run: Run, outcomes: Vec<Outcome>) {
        for outcome in outcomes {
            let known = [SECONDS, CPU, PEAK, REQUESTS].into_iter().filter(|name| outcome.figures.contains_key(*name));
            let figures: Vec<String> = known.map(|name| format!("{} {name}", rounded(outcome.get(name)))).collect();
            println!("  {}: {}", outcome.workload, figures.join(", "));
            self.results.push((run, outcome));
        }
    }

    pub fn left_unfinished(&self, contender: Contender) -> Vec<&str> {
        let of_contender = self.results.iter().filter(|(run, _)| run.contender == contender);
        of_contender.filter(|(_, outcome)| outcome.get(UNFINISHED) > 0.0).map(|(_, it)| it.workload).collect()
    }

    /// Each with its repeat.
    fn values(&self, clusters: usize, (contender, workload, figure): Measure) -> Vec<(usize, f64)> {
        let value = |(run, outcome): &(Run, Outcome)| {
            let is_meant = (run.contender, run.clusters, outcome.workload) == (contender, clusters, workload);
            outcome.figures.get(figure).filter(|_| is_meant).map(|value| (run.repeat, *value))
        };
        self.results.iter().filter_map(value).collect()
    }

    pub fn spread(&self, clusters: usize, measure: Measure) -> Option<Spread> {
        Spread::of(self.values(clusters, measure).into_iter().map(|(_, value)| value))
    }

    fn ratio(&self, clusters: usize, above: Measure, below: Measure) -> Option<Spread> {
        let divisors = self.values(clusters, below);
        Spread::of(self.values(clusters, above).into_iter().filter_map(|(repeat, value)| {
            divisors.iter().find(|(other, divisor)| *other == repeat && *divisor > 0.0).map(|(_, it)| value / it)
        }))
    }

    pub fn sizes(&self) -> BTreeSet<usize> {
        self.results.iter().map(|(run, _)| run.clusters).collect()
    }

    fn figures_table(&self, clusters: usize) -> String {
        let mut rows: Vec<(&str, &str)> = Vec::new();
        for (_, outcome) in self.results.iter().filter(|(run, _)| run.clusters == clusters) {
            for figure in outcome.figures.keys().filter(|figure| !figure.contains(':')) {
                let last_of_workload = rows.iter().rposition(|(workload, _)| *workload == outcome.workload);
                if !rows.contains(&(outcome.workload, figure)) {
                    rows.insert(last_of_workload.map_or(rows.len(), |at| at + 1), (outcome.workload, figure));
                }
            }
        }
        let line = |(workload, figure): (&str, &str)| {
            let [ours, fleet, floor] = Contender::ALL.map(|contender| (contender, workload, figure));
            let spreads = [ours, fleet, floor].map(|measure| self.spread(clusters, measure));
            let cells = spreads.into_iter().chain([self.ratio(clusters, ours, fleet)]);
            let cells = cells.map(|spread| spread.map(|spread| spread.text()).unwrap_or_default());
            row([workload, figure].map(str::to_owned).into_iter().chain(cells))
        };
        let head = head(&["Workload", "Figure", "Operator", "Fleet", "Floor", "Operator ÷ Fleet"]);
        head + &rows.into_iter().map(line).collect::<String>()
    }

    fn targets_table(&self, clusters: usize) -> String {
        let line = |(workload, figure, divisor, limit): Target| {
            let ours = (Contender::Ours, workload, figure);
            let (against, spread) = match divisor {
                Some((contender, other)) => (
                    format!(" ÷ {} {other}", contender.name()),
                    self.ratio(clusters, ours, (contender, other, figure))?,
                ),
                None => (String::new(), self.spread(clusters, ours)?),
            };
            let verdict = if spread.median() <= limit { "met" } else { "missed" };
            Some(row([&format!("{workload}, {figure}{against}"), &spread.text(), &rounded(limit), verdict]))
        };
        match TARGETS.into_iter().filter_map(line).collect::<String>() {
            rows if rows.is_empty() => rows,
            rows => format!("{}{rows}\n", head(&["Target", "Measured", "At most", ""])),
        }
    }

    pub fn table(&self) -> String {
        let section =
            |size| format!("## {size} clusters\n\n{}{}\n", self.targets_table(size), self.figures_table(size));
        let sections: String = self.sizes().into_iter().map(section).collect();
        format!("Medians, with the least and the most of the repeats.\n\n`{}`\n\n{sections}", self.setting)
    }

    pub fn write(&self, folder: &Path, plot: String) {
        let result = |(run, outcome): &(Run, Outcome)| {
            json!({
                "contender": run.contender.name(), "clusters": run.clusters, "repeat": run.repeat,
                "workload": outcome.workload, "figures": outcome.figures,
            })
        };
        let all = json!({"setting": self.setting, "results": self.results.iter().map(result).collect::<Value>()});
        fs::create_dir_all(folder).unwrap();
        for (file, text) in [("table.md", self.table()), ("results.json", format!("{all:#}")), ("plot.svg", plot)] {
            fs::write(folder.join(file), text).unwrap();
        }
    }
}
