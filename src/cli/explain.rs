//! `explain`: one agent's settings, where each comes from, and why it last changed.

use std::{process::ExitCode, sync::Arc};

use serde::Serialize;
use serde_json::json;

use super::{
    flags::AgentArguments,
    fleet_view,
    output::{self, Error, Tone},
    status::{state_of, tone},
};
use crate::{
    agent::{describe::Described, report, settings::Source},
    api::{
        Cluster, Key,
        fleet_agent::{FleetAgentStatus, READY, StoredFleetAgent},
    },
    controllers::cluster::forecast,
    time,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The Cluster's name, or NAMESPACE/NAME
    cluster: String,
    #[command(flatten)]
    view: fleet_view::Arguments,
    #[command(flatten)]
    agents: AgentArguments,
}

#[derive(Serialize)]
struct Setting {
    name: String,
    value: String,
    source: String,
    overrides: Vec<Overridden>,
}

#[derive(Serialize)]
struct Overridden {
    source: &'static str,
    value: String,
}

/// The report does not hold overridden values, or editing one would rewrite it. So they are resolved here.
async fn resolve(arguments: &Arguments, cluster: Cluster) -> Result<Vec<Described>, Error> {
    let context = arguments.view.context(&arguments.agents).await?;
    Ok(forecast::settings(&context, Arc::new(cluster)).await?)
}

pub async fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let client = arguments.view.client().await?;
    let names = std::slice::from_ref(&arguments.cluster);
    let cluster = fleet_view::select(&client, arguments.view.workspace(), names, "").await?.remove(0);
    let key = cluster.key.clone();
    let mut report = client.get::<StoredFleetAgent>(&key).await?.map(|stored| stored.status).unwrap_or_default();

    let reported = |setting: &crate::api::fleet_agent::Setting| Setting {
        name: setting.name.clone(),
        value: setting.value.clone(),
        source: setting.source.clone(),
        overrides: Vec::new(),
    };
    let settings: Vec<Setting> = match resolve(&arguments, cluster).await {
        Ok(described) => {
            // Only a look at the cluster tells which URL and CA an agent holds on to.
            let held = |name: &str| {
                report.details.settings.iter().find(|s| s.name == name && s.source == Source::Deployed.name())
            };
            let resolved = |setting: &Described| Setting {
                name: setting.field.name().to_owned(),
                value: setting.value.clone(),
                source: setting.source.name().to_owned(),
                overrides: setting
                    .overridden
                    .iter()
                    .map(|(source, value)| Overridden { source: source.name(), value: value.clone() })
                    .collect(),
            };
            described
                .iter()
                .map(|setting| held(setting.field.name()).map_or_else(|| resolved(setting), reported))
                .collect()
        }
        Err(error) => {
            report.details.notes.push(format!("These are the last reported settings. {error}"));
            report.details.settings.iter().map(reported).collect()
        }
    };

    match arguments.view.output {
        Some(format) => {
            let mut whole = json!(report);
            crate::json::merge(
                &mut whole,
                &json!({"namespace": key.namespace(), "name": key.name(), "settings": settings}),
            );
            output::structured(format, &whole);
        }
        None => print(&key, &report, &settings),
    }
    Ok(ExitCode::SUCCESS)
}

fn print(key: &Key, report: &FleetAgentStatus, settings: &[Setting]) {
    let (state, message) = state_of(report);
    output::line(tone(state), &format!("Cluster {key}: {state}. {message}"));
    for condition in report.conditions.iter().filter(|c| c.type_ != READY && c.reason != state && c.status != "True") {
        output::line(
            tone(&condition.reason),
            &format!("{}: {}. {}", condition.type_, condition.reason, condition.message),
        );
    }
    report.details.notes.iter().for_each(|note| output::line(Tone::Pending, &format!("Note: {note}")));

    output::print(if report.changes.is_empty() { "\nNo changes are recorded.\n" } else { "\n" });
    if !report.changes.is_empty() {
        let rows =
            report.changes.iter().map(|c| (Tone::Plain, [time::format(c.time.0), c.kind.clone(), report::summary(c)]));
        output::table(["CHANGED", "KIND", "BECAUSE"], rows);
    }

    output::print("\n");
    let rows = settings.iter().flat_map(|setting| {
        let overridden = setting
            .overrides
            .iter()
            .map(|other| (Tone::Pending, ["  overrides", other.source, &other.value].map(str::to_owned)));
        [(Tone::Plain, [setting.name.clone(), setting.source.clone(), setting.value.clone()])]
            .into_iter()
            .chain(overridden)
    });
    output::table(["SETTING", "SOURCE", "VALUE"], rows);
}
