//! `render`: an agent's manifests, from files alone.

use std::{path::PathBuf, process::ExitCode};

use serde_json::{Value, json};

use super::{
    Error, files,
    output::{self, Format},
    run::supported_version,
};
use crate::{
    agent::{
        endpoint::Endpoint,
        render,
        resolve::{Inputs, Installation, resolve},
        settings::Settings,
    },
    api::{
        Key, Kind, ObjectId, RawObject,
        agent_policy::{NAME, Policy},
        cluster::Cluster,
    },
    controllers::caches::load_config,
    digest::Digest,
    fleet::{
        goyaml, names,
        tuning::{FleetController, Tuning},
        version::Version,
    },
    json::JsonExt,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Clusters, the fleet-controller ConfigMap and whatever else applies: a file, a folder, or - for standard input
    #[arg(short, long = "filename", value_name = "PATH", required = true)]
    files: Vec<PathBuf>,
    /// The workspace of objects that name none
    #[arg(short, long, default_value = "fleet-default")]
    namespace: String,
    /// Fleet's system namespace
    #[arg(long, default_value = names::DEFAULT_SYSTEM_NAMESPACE, value_name = "NAMESPACE")]
    system_namespace: String,
    /// The Fleet version whose manifest to render [default: that of the image's tag]
    #[arg(long, value_parser = supported_version, value_name = "VERSION")]
    fleet_version: Option<Version>,
    /// Print the clientID, variables' values and pull Secrets instead of their digests
    #[arg(long)]
    show_secrets: bool,
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: Format,
}

/// Returns whether there was anything to hide.
fn hide_secrets(settings: &mut Settings) -> bool {
    let hidden = |text: &str| if text.is_empty() { String::new() } else { Digest::of(text).to_string() };
    let before = (settings.client_id.value.clone(), settings.env.value.clone());
    settings.client_id.value = hidden(&settings.client_id);
    for value in
        settings.env.value.as_array_mut().into_iter().flatten().filter_map(|variable| variable.get_mut("value"))
    {
        *value = hidden(value.text("")).into();
    }
    before != (settings.client_id.value.clone(), settings.env.value.clone())
}

pub fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let system_namespace = &arguments.system_namespace;
    let objects = files::read(
        &arguments.files,
        &files::Namespaces { system: system_namespace, workspace: Some(&arguments.namespace) },
    )?;
    let find = |kind: Kind, key: &Key| objects.iter().find(|object| ObjectId::of(object) == kind.id(key));
    let fleets_own = Key::new(system_namespace, names::CONTROLLER);
    let config = match find(Kind::ConfigMap, &fleets_own) {
        Some(map) => load_config(&RawObject::from_value(map)?),
        None => return Err(format!("the files hold no ConfigMap {fleets_own}. Add it with -f.").into()),
    };
    let config = config.map_err(|error| format!("ConfigMap {fleets_own}: {error}. Correct it."))?;
    let controller =
        find(Kind::Deployment, &fleets_own).map(|found| FleetController::from_deployment_spec(&found["spec"]));
    let installation = Installation {
        system_namespace,
        config: &config,
        process: &Tuning::default(),
        controller: controller.as_ref(),
        forced_version: arguments.fleet_version,
    };

    let mut agents: Vec<(Key, Vec<Value>)> = Vec::new();
    let mut has_hidden = false;
    for object in objects.iter().filter(|object| object["kind"] == Kind::Cluster.name()) {
        let cluster = Cluster::from_raw(&RawObject::from_value(object)?, None);
        let secret =
            cluster.kubeconfig_secret.as_ref().and_then(|key| find(Kind::Secret, key)).map(Endpoint::of_secret);
        let policy_in = |namespace| {
            find(Kind::AgentPolicy, &Key::new(namespace, NAME))
                .map(|found| Ok::<_, Error>(Policy::from_raw(&RawObject::from_value(found)?).rules?))
                .transpose()
        };
        let policies = [policy_in(cluster.key.namespace())?, policy_in(system_namespace)?];
        let mut settings = resolve(Inputs {
            secret: secret.as_ref(),
            ..Inputs::new(installation, &cluster, policies.each_ref().map(Option::as_ref))
        })?;
        settings.notes.iter().for_each(|note| output::note(&format!("{}: {note}", cluster.key)));
        has_hidden |= !arguments.show_secrets && hide_secrets(&mut settings);
        let mut manifests = render::manifests(&settings);
        for name in settings.copied_pull_secrets() {
            let original = find(Kind::Secret, &fleets_own.sibling(name));
            has_hidden |= original.is_some() && !arguments.show_secrets;
            manifests.extend(
                original.filter(|_| arguments.show_secrets).map(|secret| render::secret_copy(&settings, name, secret)),
            );
        }
        agents.push((cluster.key, manifests));
    }
    if agents.is_empty() {
        return Err("the files hold no Cluster. Add one with -f.".into());
    }

    match arguments.output {
        Format::Json => {
            let items: Vec<&Value> = agents.iter().flat_map(|(_, manifests)| manifests).collect();
            output::structured(Format::Json, &json!({"apiVersion": "v1", "kind": "List", "items": items}));
        }
        Format::Yaml => {
            for (cluster, manifest) in
                agents.iter().flat_map(|(key, manifests)| manifests.iter().map(move |m| (key, m)))
            {
                output::print(&format!("---\n# Cluster {cluster}\n{}", goyaml::document(manifest)));
            }
        }
    }
    if has_hidden {
        output::note("Values that may be secret are left out or shown as digests. --show-secrets prints them.");
    }
    Ok(ExitCode::SUCCESS)
}
