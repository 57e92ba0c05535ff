//! The parts of a workload that are ours. Their absence is compared too, so a removal is a change.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::normalise;
use crate::{
    agent::{
        field::{Field, Part},
        render::{
            patch,
            places::{Place, VOLUME_NAMES, places},
        },
        workload::{Workload, name_of},
    },
    api::marks,
    fleet::{
        image,
        names::{AGENT_CONTAINERS, CONTAINER_LISTS, OS_LABEL},
    },
    json::{self, JsonExt, or_null},
    policy::strategic_merge,
};

/// FleetAgents store digests of a [`view`] in `status.admitted`, so this list never changes. Any other field is left
/// out of a view while it is empty, and so a new setting leaves those digests as they are.
const ALWAYS_IN_VIEW: [Field; 14] = {
    use {self::Part::*, Field::*};
    [
        HostNetwork,
        Affinity,
        Tolerations,
        PriorityClass,
        ImagePullSecrets,
        SecurityContext,
        Image,
        ImagePullPolicy,
        Debug,
        Resources,
        Part(ServiceAccount),
        Part(NodeSelector),
        Part(Volumes),
        Part(Containers),
    ]
};

/// The fields in which two workloads differ.
#[derive(Debug, Default)]
pub struct Differences {
    /// These replace the pods.
    pub template: Vec<Field>,
    pub other: Vec<Field>,
}

impl Differences {
    pub fn is_empty(&self) -> bool {
        self.template.is_empty() && self.other.is_empty()
    }
}

pub fn differences(wanted: &Workload, live: &Workload) -> Differences {
    let (ours, theirs) = (view(wanted), view(live));
    let mut template: Vec<Field> = Field::all().filter(|it| ours.get(it.name()) != theirs.get(it.name())).collect();
    template.sort_by_key(|field| field.name());
    if wanted.kind != live.kind || template.contains(&Part::Containers.into()) {
        // Another layout shifts every field of the containers, which would bury the real causes.
        template.retain(|field| *field == Field::Image && first_image(wanted) != first_image(live));
        template.push(Field::FleetVersion);
    }
    let replicas = (wanted.replicas() != live.replicas()).then_some(Field::Replicas);
    let strategy = (wanted.is_recreate() != live.is_recreate()).then_some(Part::Strategy.into());
    Differences { template, other: replicas.into_iter().chain(strategy).collect() }
}

pub fn first_image(workload: &Workload) -> &str {
    ours(workload.pod_spec().at("/containers"), &AGENT_CONTAINERS).next().map_or("", |it| it.text("/image"))
}

fn ours<'a>(list: &'a Value, names: &'a [&str]) -> impl Iterator<Item = &'a Value> {
    list.items("").iter().filter(|item| names.contains(&name_of(item)))
}

/// One form of a field's value in a pod or a container.
fn normalised(field: Field, holder: &Value, key: &str) -> Value {
    let value = &holder[key];
    or_null(match field {
        Field::Affinity => normalise::affinity(value),
        Field::Tolerations => normalise::tolerations(value),
        Field::Resources => normalise::resources(value),
        Field::ImagePullSecrets => normalise::set(value.items("")),
        Field::ImagePullPolicy if json::is_empty(value) => image::default_pull_policy(holder.text("/image")).into(),
        Field::Debug => [value.items(""), holder.items("/args")].concat().into(),
        Field::Part(Part::NodeSelector) => value[OS_LABEL].clone(),
        Field::Part(Part::Volumes) => normalise::set(&ours(value, &VOLUME_NAMES).cloned().collect::<Vec<_>>()),
        _ => value.clone(),
    })
}

/// The normalised pod template, by the name of the field behind each part.
pub fn view(workload: &Workload) -> BTreeMap<&'static str, Vec<Value>> {
    let (pod, mut view) = (workload.pod_spec(), BTreeMap::<_, Vec<Value>>::new());
    let mut containers: Vec<&Value> =
        CONTAINER_LISTS.iter().flat_map(|list| ours(&pod[list], &AGENT_CONTAINERS)).collect();
    containers.sort_by_key(|container| name_of(container));
    let mut add = |field: Field, value| view.entry(field.name()).or_default().push(value);
    for (field, place) in places() {
        match place {
            Place::Pod(key) => add(field, normalised(field, pod, key)),
            Place::Container(key) => containers.iter().for_each(|it| add(field, normalised(field, it, key))),
            Place::Variable(_) => {}
        }
    }
    for container in containers {
        for variable in normalise::env(container.at("/env")).items("") {
            let own = places().find(|(_, place)| matches!(place, Place::Variable(name) if *name == name_of(variable)));
            add(own.map_or(Field::Env, |(field, _)| field), json!([name_of(container), variable]));
        }
    }
    let additions = patch::additions(workload);
    if !additions.is_null() {
        add(Field::PodTemplate, patch::project(workload.template(), &additions));
    }
    view.retain(|name, values| {
        values.iter().any(|value| !value.is_null()) || ALWAYS_IN_VIEW.iter().any(|field| field.name() == *name)
    });
    view
}

/// `live` with our parts replaced. An equivalent template is left as it is, or the pods would go.
pub fn merged(wanted: &Workload, live: &Workload) -> Workload {
    let mut merged = marks::adopted(live, wanted).scaled(wanted.replicas());
    if wanted.is_recreate() != live.is_recreate() {
        let strategy = if wanted.is_recreate() { "Recreate" } else { "RollingUpdate" };
        json::set(&mut merged.spec, &["strategy"], json!({"type": strategy}));
    }
    if !differences(wanted, live).template.is_empty() {
        json::set(&mut merged.spec, &["template"], merged_template(wanted, live));
        merged.raise_min_ready_seconds(wanted.min_ready_seconds());
    }
    patch::with_additions(merged, &patch::additions(wanted))
}

fn merged_template(wanted: &Workload, live: &Workload) -> Value {
    let (mut template, additions) = (live.template().clone(), patch::additions(wanted));
    patch::remove(&mut template, &patch::additions(live));
    let pod = merged_pod(wanted.pod_spec(), &template["spec"]);
    json::set(&mut template, &["spec"], pod);
    if additions.is_null() { template } else { strategic_merge::merged(&template, &additions) }
}

/// Whether a pod template holds anything that is not ours. A live one may, but a Bundle's must not.
pub fn has_foreign_parts(wanted: &Workload, other: &Workload) -> bool {
    merged_template(wanted, other)["spec"] != *wanted.pod_spec()
}

fn merged_pod(wanted: &Value, live: &Value) -> Value {
    let mut pod = live.clone();
    for (field, place) in places() {
        if let Place::Pod(key) = place {
            replace(&mut pod, wanted, field, key);
        }
    }
    for list in CONTAINER_LISTS {
        let containers = wanted[list].items("").iter().map(|container| {
            let existing = live[list].items("").iter().find(|other| name_of(other) == name_of(container));
            existing.map_or_else(|| container.clone(), |existing| merged_container(container, existing))
        });
        json::set(&mut pod, &[list], with_foreign(containers.collect(), &live[list], &AGENT_CONTAINERS));
    }
    pod
}

fn merged_container(wanted: &Value, live: &Value) -> Value {
    let mut container = live.clone();
    let own =
        places().filter_map(|(field, place)| if let Place::Container(key) = place { Some((field, key)) } else { None });
    own.chain([(Field::Env, "env"), (Field::Debug, "args")])
        .for_each(|(field, key)| replace(&mut container, wanted, field, key));
    container
}

/// Others may add node selectors and volumes. Every other field is ours as a whole.
fn replace(holder: &mut Value, wanted: &Value, field: Field, key: &str) {
    match field {
        Field::Part(Part::NodeSelector) => json::set(holder, &[key, OS_LABEL], wanted[key][OS_LABEL].clone()),
        Field::Part(Part::Volumes) => {
            let all = with_foreign(wanted[key].items("").to_vec(), &holder[key], &VOLUME_NAMES);
            json::set(holder, &[key], all);
        }
        _ => json::set(holder, &[key], wanted[key].clone()),
    }
}

fn with_foreign(mut items: Vec<Value>, live: &Value, our_names: &[&str]) -> Value {
    let is_wanted = |name: &str| items.iter().any(|item| name_of(item) == name);
    let foreign = live.items("").iter().filter(|item| !our_names.contains(&name_of(item)) && !is_wanted(name_of(item)));
    items.extend(foreign.cloned().collect::<Vec<_>>());
    or_null(items)
}
