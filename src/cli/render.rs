//! `render`: an agent's manifests, from files alone.

use std::{collections::HashMap, path::PathBuf, process::ExitCode, sync::Arc};

use serde::de::DeserializeOwned;
use serde_json::json;

use super::{
    files::{self, Manifest},
    flags::supported_version,
    output::{self, Error, Format},
    validation::unknown_field,
};
use crate::{
    agent::{
        endpoint::Endpoint,
        installation::Installation,
        render,
        resolve::{Origins, resolve},
        settings::Settings,
    },
    api::{Cluster, Key, Kind, Object, ObjectId, agent_policy::StoredPolicy},
    controllers::caches::load_config,
    digest::Digest,
    fleet::{
        goyaml, names,
        tuning::{FleetController, Tuning},
        version::Version,
    },
    policy::{Policy, PolicySet},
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
    let variables = settings.env.value.as_array_mut().into_iter().flatten().filter_map(|it| it.get_mut("value"));
    let mut has_hidden = !settings.client_id.is_empty();
    for value in variables.chain(settings.pod_template.value.iter_mut().flat_map(|patch| patch.values_mut())) {
        *value = hidden(value.as_str().unwrap_or_default()).into();
        has_hidden |= value != "";
    }
    settings.client_id.value = hidden(&settings.client_id);
    has_hidden
}

fn find<K: kube::Resource<DynamicType = ()> + DeserializeOwned>(
    manifests: &HashMap<&ObjectId, &Manifest>,
    key: &Key,
) -> Result<Option<K>, String> {
    manifests.get(&Kind::of::<K>().id(key)).map(|manifest| manifest.decode()).transpose()
}

pub fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let system_namespace = &arguments.system_namespace;
    let namespaces = files::Namespaces { system: system_namespace, workspace: Some(&arguments.namespace) };
    let mut objects = Vec::new();
    for (place, manifest) in files::read(&arguments.files, &namespaces)?.manifests {
        unknown_field(&manifest).inspect(|field| output::note(&format!("{place}: ignoring the unknown field {field}")));
        objects.push(manifest);
    }
    let by_id = objects.iter().map(|manifest| (&manifest.id, manifest)).collect();
    let fleets_own = Key::new(system_namespace, names::CONTROLLER);
    let map = find(&by_id, &fleets_own)?.ok_or(format!("the files hold no ConfigMap {fleets_own}. Add it with -f."))?;
    let config = load_config(map).map_err(|error| format!("ConfigMap {fleets_own}: {error}. Correct it."))?;
    let controller = find(&by_id, &fleets_own)?.map(FleetController::from_deployment);
    let installation = Installation {
        system_namespace,
        config: &config,
        process: &Tuning::default(),
        controller: controller.as_ref(),
        forced_version: arguments.fleet_version,
    };

    let mut agents: Vec<(Key, Vec<Object>)> = Vec::new();
    let mut has_hidden = false;
    let stored =
        objects.iter().filter(|manifest| manifest.id.kind == Kind::AgentPolicy).map(Manifest::decode::<StoredPolicy>);
    let policies: Vec<Arc<Policy>> =
        stored.map(|stored| Ok(Arc::new(stored?.into()))).collect::<Result<_, String>>()?;
    let in_namespace =
        |namespace: &str| policies.iter().filter(|it| it.key.namespace() == namespace).cloned().collect();
    for manifest in objects.iter().filter(|manifest| manifest.id.kind == Kind::Cluster) {
        let cluster: Cluster = manifest.decode()?;
        let secret = cluster.kubeconfig_secret.as_ref().map_or(Ok(None), |key| find(&by_id, key))?;
        let secret = secret.as_ref().map(Endpoint::of_secret);
        let policies = PolicySet::for_cluster(&cluster, system_namespace, in_namespace).checked()?;
        let mut settings =
            resolve(Origins { secret: secret.as_ref(), ..Origins::new(installation, &cluster, &policies) })?;
        settings.notes.iter().for_each(|note| output::note(&format!("{}: {note}", cluster.key)));
        has_hidden |= !arguments.show_secrets && hide_secrets(&mut settings);
        let mut manifests = render::first_installation(&settings);
        for name in settings.copied_pull_secrets() {
            let original = find(&by_id, &fleets_own.sibling(name))?;
            has_hidden |= original.is_some() && !arguments.show_secrets;
            manifests.extend(
                original
                    .filter(|_| arguments.show_secrets)
                    .map(|secret| render::secret_copy(&settings, name, &secret).into()),
            );
        }
        agents.push((cluster.key, manifests));
    }
    if agents.is_empty() {
        return Err("the files hold no Cluster. Add one with -f.".into());
    }

    match arguments.output {
        Format::Json => {
            let items: Vec<&Object> = agents.iter().flat_map(|(_, manifests)| manifests).collect();
            output::structured(Format::Json, &json!({"apiVersion": "v1", "kind": "List", "items": items}));
        }
        Format::Yaml => {
            for (cluster, manifest) in
                agents.iter().flat_map(|(key, manifests)| manifests.iter().map(move |m| (key, m)))
            {
                output::print(format!("---\n# Cluster {cluster}\n{}", goyaml::document(&json!(manifest))));
            }
        }
    }
    if has_hidden {
        output::note("Values that may be secret are left out or shown as digests. --show-secrets prints them.");
    }
    Ok(ExitCode::SUCCESS)
}
