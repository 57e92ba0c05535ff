//! `explain`: one agent's settings, where each comes from, and why it last changed.

use std::process::ExitCode;

use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Error, fleet_view,
    output::{self, Tone},
    run::AgentArguments,
    status::{report_of, state_of, tone},
};
use crate::{
    agent::{describe::Described, report},
    api::{
        Key, Kind,
        fleet_agent::{FleetAgentStatus, READY},
    },
    controllers::agent::forecast,
    json::timestamp,
    runtime::client::Client,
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
    overrides: Vec<Value>,
}

/// The report does not hold overridden values, or editing one would rewrite it. So they are resolved here.
async fn resolve(arguments: &Arguments, client: &Client, cluster: &Value) -> Result<Vec<Described>, Error> {
    let context = arguments.view.context(client, &arguments.agents).await?;
    fleet_view::assume(&context, cluster)?;
    Ok(forecast::settings(&context, &Key::of(cluster)).await?)
}

pub async fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let client = arguments.view.client().await?;
    let names = std::slice::from_ref(&arguments.cluster);
    let cluster = fleet_view::select(&client, arguments.view.workspace(), names, "").await?.pop().unwrap_or_default();
    let key = Key::of(&cluster);
    let mut report = report_of(
        client
            .get(&Kind::FleetAgent.id(&key))
            .await
            .or_else(|e| if e.code() == Some(404) { Ok(None) } else { Err(e) })?
            .as_ref(),
    );

    let reported = |setting: &crate::api::fleet_agent::Setting| Setting {
        name: setting.name.clone(),
        value: setting.value.clone(),
        source: setting.source.clone(),
        overrides: Vec::new(),
    };
    let settings: Vec<Setting> = match resolve(&arguments, &client, &cluster).await {
        Ok(described) => {
            // Only a look at the cluster tells which URL and CA an agent holds on to.
            let held = |name: &str| report.details.settings.iter().find(|s| s.name == name && s.source == "Deployed");
            let resolved = |setting: &Described| Setting {
                name: setting.name.to_owned(),
                value: setting.value.clone(),
                source: setting.source.name().to_owned(),
                overrides: setting
                    .overridden
                    .iter()
                    .map(|(source, value)| json!({"source": source.name(), "value": value}))
                    .collect(),
            };
            described.iter().map(|setting| held(setting.name).map_or_else(|| resolved(setting), reported)).collect()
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
            report.changes.iter().map(|c| (Tone::Plain, [timestamp(c.time.0), c.kind.clone(), report::summary(c)]));
        output::table(["CHANGED", "KIND", "BECAUSE"], rows);
    }

    output::print("\n");
    let rows = settings.iter().flat_map(|setting| {
        let overridden = setting.overrides.iter().map(|other| {
            let [source, value] = ["source", "value"].map(|field| other[field].as_str().unwrap_or_default().to_owned());
            (Tone::Pending, ["  overrides".to_owned(), source, value])
        });
        [(Tone::Plain, [setting.name.clone(), setting.source.clone(), setting.value.clone()])]
            .into_iter()
            .chain(overridden)
    });
    output::table(["SETTING", "SOURCE", "VALUE"], rows);
}
