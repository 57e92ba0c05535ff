//! The Bundle through which a running agent applies its own objects.

use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};

use super::{compare, compare::workload, render, settings::Settings};
use crate::{
    api::{Key, Kind, ObjectId, Write},
    fleet::{
        gojson::{self, Field, Presence::IfNotEmpty, Type},
        goyaml, keys, names,
        objectset::{self, Owner},
        version::Feature,
    },
    json::{self, JsonExt},
    yaml,
};

/// When we last changed the content. The deadline for the agent to apply it counts from here.
const CHANGED_AT: &str = "fleet-agent-operator.io/changed-at";
const RESOURCE_NAME: &str = "agent.yaml";

/// What Fleet hashes to identify a Bundle's content.
const MANIFEST: Type = Type::Struct(&[Field(
    "resources",
    IfNotEmpty,
    &Type::List(&Type::Struct(&[
        Field("name", IfNotEmpty, &Type::Text),
        Field("content", IfNotEmpty, &Type::Text),
        Field("encoding", IfNotEmpty, &Type::Text),
    ])),
)]);

pub struct LiveBundle {
    pub object: Value,
    documents: Vec<Value>,
}

impl LiveBundle {
    pub fn new(object: Value) -> Self {
        let content = object.at("/spec/resources")[0].text("/content");
        let mut documents = yaml::parse_all(content).unwrap_or_default();
        if documents.iter().any(|document| document.text("/kind").parse::<Kind>().is_err()) {
            documents.clear();
        }
        Self { object, documents }
    }

    pub fn workload(&self) -> Option<&Value> {
        self.documents.iter().find(|document| is_workload(document))
    }

    pub fn changed_at(&self) -> Option<Timestamp> {
        self.object.annotation(CHANGED_AT).parse().ok()
    }

    /// The first half of the `deploymentID` of a BundleDeployment that carries this content.
    pub fn manifest_id(&self) -> String {
        let manifest = json!({"resources": self.object.at("/spec/resources")});
        let bytes = gojson::encode(&gojson::canonical(&manifest, &MANIFEST).unwrap_or_default(), &MANIFEST) + "\n";
        format!("s-{}", &hex::encode(Sha256::digest(bytes))[..61])
    }
}

pub fn is_workload(object: &Value) -> bool {
    matches!(object.text("/kind"), "Deployment" | "StatefulSet")
}

/// The bundled objects. Where the live Bundle has an equivalent pod template in another spelling,
/// that spelling is kept: the agent would restart itself over any difference between the two writers.
pub fn objects(settings: &Settings, workload_kind: Kind, live: Option<&LiveBundle>) -> Vec<Value> {
    let mut objects = render::bundled(settings, workload_kind);
    let wanted = objects.iter_mut().find(|object| is_workload(object));
    if let Some((wanted, bundled)) = wanted.zip(live.and_then(LiveBundle::workload))
        && workload::differences(wanted, bundled).template.is_empty()
        && !workload::has_foreign_parts(wanted, bundled)
    {
        json::set(wanted, "/spec/template/spec", bundled.at("/spec/template/spec").clone());
    }
    objects
}

fn spec(settings: &Settings, objects: &[Value]) -> Value {
    let ignore = settings.version.has(Feature::EmptyIgnoreOptions).then(|| json!({}));
    let target = json::without_nulls(json!({
        "clusterName": settings.cluster.name(),
        "clusterSelector": {"matchExpressions": [{"key": keys::NON_MANAGED_AGENT, "operator": "DoesNotExist"}]},
        "ignore": ignore,
    }));
    json::without_nulls(json!({
        "defaultNamespace": *settings.namespace,
        "helm": {"takeOwnership": true},
        "ignore": ignore,
        "resources": [{"name": RESOURCE_NAME, "content": goyaml::documents(objects)}],
        "targets": [target],
    }))
}

pub fn render(settings: &Settings, objects: &[Value], workspace_uid: &str) -> Value {
    let key = settings.cluster.sibling(&names::agent_bundle(settings.cluster.name()));
    let workspace = Key::global(settings.cluster.namespace());
    let owner = Owner { kind: Kind::Namespace, key: &workspace, uid: workspace_uid };
    let bundle = Kind::Bundle.object(&key, json!({"spec": spec(settings, objects)}));
    objectset::mark_owned(bundle, objectset::BUNDLE_SET, &owner)
}

/// Whether the live Bundle means the same. If so it is left byte for byte, since any change to its
/// text costs a Helm upgrade on the cluster.
pub fn is_equivalent(wanted: &Value, objects: &[Value], live: &LiveBundle) -> bool {
    let targets = |bundle: &Value| -> Vec<Value> {
        bundle.items("/spec/targets").iter().map(|t| json!([t["clusterName"], t["clusterSelector"]])).collect()
    };
    let has = |object: &Value| {
        let bundled = live.documents.iter().find(|document| ObjectId::of(document) == ObjectId::of(object));
        bundled.is_some_and(|bundled| match is_workload(object) {
            true => workload::differences(object, bundled).is_empty() && !workload::has_foreign_parts(object, bundled),
            false => !compare::differs(object, bundled),
        })
    };
    ["/spec/defaultNamespace", "/spec/helm/takeOwnership"].iter().all(|field| wanted.at(field) == live.object.at(field))
        && targets(wanted) == targets(&live.object)
        && live.object.items("/spec/resources").len() == 1
        && live.documents.len() == objects.len()
        && objects.iter().all(has)
}

pub fn write(wanted: &Value, live: Option<&LiveBundle>, now: Timestamp) -> Option<Write> {
    let Some(live) = live else {
        return Some(Write::Upsert(wanted.clone()));
    };
    let mut merged = compare::with_marks(&live.object, wanted);
    json::merge(
        &mut merged,
        &json!({"metadata": {"annotations": {CHANGED_AT: json::timestamp(now)}}, "spec": wanted["spec"]}),
    );
    // Fleet's controller writes the status all the time, and the fields above are ours alone, so
    // the UID is guard enough.
    let mut patch = json::merge_patch(&live.object, &merged)?;
    json::set(&mut patch, "/metadata/uid", live.object.uid().into());
    Some(Write::Patch(ObjectId::of(wanted), patch))
}
