//! The Bundle through which a running agent applies its own objects.

use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};

use super::{
    compare::{self, template},
    settings::Settings,
    workload::{KINDS, Workload},
};
use crate::{
    api::{JsonObject, Kind, Object, ObjectExt, Variant, Write, marks},
    fleet::{
        gojson::{self, Field, Presence::IfNotEmpty, Type},
        goyaml, keys, names, objectset,
        version::Feature,
    },
    json::{self, JsonExt},
    time, yaml,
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

#[derive(Clone)]
pub struct LiveBundle {
    pub object: JsonObject,
    /// Empty unless we know every one of them.
    documents: Vec<Object>,
}

impl LiveBundle {
    pub fn new(object: JsonObject) -> Self {
        let documents = yaml::parse_all(object.spec.text("/resources/0/content")).unwrap_or_default();
        Self { documents: documents.iter().map(Object::from_json).collect::<Option<_>>().unwrap_or_default(), object }
    }

    pub fn workload(&self) -> Option<&Workload> {
        self.documents.iter().filter_map(Workload::of).find(|workload| KINDS.contains(&workload.kind))
    }

    pub fn changed_at(&self) -> Option<Timestamp> {
        self.object.annotation(CHANGED_AT)?.parse().ok()
    }

    /// The first half of the `deploymentID` of a BundleDeployment that carries this content.
    pub fn manifest_id(&self) -> String {
        let manifest = json!({"resources": self.object.spec.at("/resources")});
        let bytes = gojson::encode(&gojson::canonical(&manifest, &MANIFEST).unwrap_or_default(), &MANIFEST) + "\n";
        format!("s-{}", &hex::encode(Sha256::digest(bytes))[..61])
    }
}

/// Where the live Bundle has an equivalent pod template in another spelling, that spelling is kept: the agent
/// would restart itself over any difference between the two writers.
pub fn respelt(mut objects: Vec<Object>, live: Option<&LiveBundle>) -> Vec<Object> {
    for object in &mut objects {
        if let (Object::JsonObject(wanted), Some(bundled)) = (object, live.and_then(LiveBundle::workload))
            && template::differences(wanted, bundled).template.is_empty()
            && !template::has_foreign_parts(wanted, bundled)
        {
            wanted.set_pod_spec(bundled.pod_spec().clone());
        }
    }
    objects
}

pub fn text(objects: &[Object]) -> String {
    goyaml::documents(json!(objects).items(""))
}

fn spec(settings: &Settings, content: &str) -> Value {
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
        "resources": [{"name": RESOURCE_NAME, "content": content}],
        "targets": [target],
    }))
}

/// Whether the live Bundle means the same. If so it is left byte for byte, since any change to its
/// text costs a Helm upgrade on the cluster.
fn is_equivalent(settings: &Settings, objects: &[Object], live: &LiveBundle) -> bool {
    let meaning = |spec: &Value| {
        let targets: Vec<_> =
            spec.items("/targets").iter().map(|it| [it.at("/clusterName"), it.at("/clusterSelector")]).collect();
        json!([spec.at("/defaultNamespace"), spec.at("/helm/takeOwnership"), spec.items("/resources").len(), targets])
    };
    let has = |wanted: &Object| match (wanted, live.documents.iter().find(|bundled| bundled.id() == wanted.id())) {
        (Object::JsonObject(wanted), Some(Object::JsonObject(bundled))) => {
            template::differences(wanted, bundled).is_empty()
                && !template::has_foreign_parts(wanted, bundled)
                && wanted.swap_mark() == bundled.swap_mark()
        }
        (_, bundled) => bundled.is_some_and(|bundled| !compare::differs(wanted, bundled)),
    };
    meaning(&spec(settings, "")) == meaning(&live.object.spec)
        && live.documents.len() == objects.len()
        && objects.iter().all(has)
}

/// The write that gives the Bundle these objects, if it needs one. `workspace_uid` is its owner's. The
/// annotation goes along with a change.
pub fn write(
    settings: &Settings,
    objects: &[Object],
    workspace_uid: &str,
    live: Option<&LiveBundle>,
    annotation: Option<(&str, &str)>,
    now: Timestamp,
) -> Option<Write> {
    if live.is_some_and(|live| live.object.is_deleting() || is_equivalent(settings, objects, live)) {
        return None;
    }
    let key = settings.cluster.sibling(&names::agent_bundle(settings.cluster.name()));
    let owner = Kind::Namespace.named("", key.namespace()).with_uid(workspace_uid);
    let wanted = JsonObject::new(Kind::Bundle, &key, spec(settings, &text(objects)));
    let wanted = marks::in_owned_set(wanted, objectset::BUNDLE_SET, &owner);
    let wanted = annotation.into_iter().fold(wanted, |wanted, (key, text)| wanted.with_annotation(key, text));
    let Some(LiveBundle { object: live, .. }) = live else { return Some(Write::upsert(&wanted)) };
    let mut merged = marks::adopted(live, &wanted).with_annotation(CHANGED_AT, &time::format(now));
    json::merge(&mut merged.spec, &wanted.spec);
    // Fleet's controller writes the status all the time, and the fields above are ours alone, so
    // the UID is guard enough.
    Some(Write::patch(live.reference(), json::merge_patch(&json!(live), &json!(merged))?))
}
