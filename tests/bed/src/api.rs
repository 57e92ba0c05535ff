//! A small blocking Kubernetes client that shares no code with the operator's.

use std::{
    collections::BTreeMap,
    io::{BufRead as _, BufReader},
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

use crate::{Json, base64};

const GROUPS: [(&str, &[&str]); 15] = [
    ("apps/v1", &["deployments", "statefulsets", "replicasets"]),
    ("rbac.authorization.k8s.io/v1", &["roles", "rolebindings", "clusterroles", "clusterrolebindings"]),
    ("networking.k8s.io/v1", &["networkpolicies"]),
    ("policy/v1", &["poddisruptionbudgets"]),
    ("scheduling.k8s.io/v1", &["priorityclasses"]),
    ("coordination.k8s.io/v1", &["leases"]),
    ("batch/v1", &["jobs"]),
    ("authorization.k8s.io/v1", &["selfsubjectaccessreviews", "subjectaccessreviews"]),
    ("apiextensions.k8s.io/v1", &["customresourcedefinitions"]),
    ("admissionregistration.k8s.io/v1", &["validatingadmissionpolicies", "validatingadmissionpolicybindings"]),
    ("admissionregistration.k8s.io/v1", &["validatingwebhookconfigurations"]),
    ("admissionregistration.k8s.io/v1beta1", &["mutatingadmissionpolicies", "mutatingadmissionpolicybindings"]),
    ("fleet-agent-operator.io/v1alpha1", &["fleetagents", "agentpolicies"]),
    ("fleet.cattle.io/v1alpha1", &["clusters", "clustergroups", "clusterregistrations", "clusterregistrationtokens"]),
    ("fleet.cattle.io/v1alpha1", &["bundles", "bundledeployments", "gitrepos", "contents"]),
];

/// The real URL and CA behind each alias.
static ALIASES: Mutex<BTreeMap<String, (String, String)>> = Mutex::new(BTreeMap::new());

/// A status of zero means that there was no reply.
#[derive(Debug)]
pub struct Refusal {
    pub status: u16,
    pub message: String,
}

/// Objects are named by their plural resource and `namespace/name`.
#[derive(Clone)]
pub struct Api {
    pub(crate) agent: ureq::Agent,
    /// Where requests go, which is `server` unless that is an alias.
    address: String,
    pub server: String,
    pub ca: String,
    pub token: String,
}

pub(crate) fn api_version(resource: &str) -> &'static str {
    GROUPS.iter().find(|(_, resources)| resources.contains(&resource)).map_or("v1", |(version, _)| version)
}

fn collection(resource: &str, namespace: &str) -> String {
    let root = if api_version(resource) == "v1" { "api" } else { "apis" };
    let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
    format!("/{root}/{}{scope}/{resource}", api_version(resource))
}

fn path(resource: &str, key: &str) -> String {
    let (namespace, name) = key.split_once('/').unwrap_or(("", key));
    format!("{}/{name}", collection(resource, namespace))
}

/// A kind's plural resource.
pub fn resource_of(kind: &str) -> String {
    let kind = kind.to_lowercase();
    kind.strip_suffix('y')
        .map_or_else(|| kind.clone() + if kind.ends_with('s') { "es" } else { "s" }, |stem| format!("{stem}ies"))
}

impl Api {
    pub fn new(server: &str, ca: &str, token: &str) -> Self {
        let real = ALIASES.lock().get(server).cloned();
        let (address, trusted) = real.unwrap_or((server.to_owned(), ca.to_owned()));
        let roots = parse_pem(trusted.as_bytes()).filter_map(|item| match item {
            Ok(PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        });
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::from(roots)).build())
            .proxy(None)
            .http_status_as_error(false)
            .max_idle_connections_per_host(8)
            .timeout_global(Some(Duration::from_secs(60)));
        let [server, ca, token] = [server, ca, token].map(str::to_owned);
        Self { agent: config.build().into(), address, server, ca, token }
    }

    /// From now on, this process's clients for that URL come here, whatever CA they are given.
    pub fn answer_to(&self, url: &str) {
        ALIASES.lock().insert(url.to_owned(), (self.server.clone(), self.ca.clone()));
    }

    pub fn plain(server: &str) -> Self {
        Self::new(server, "", "")
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.to_owned(), ..self.clone() }
    }

    pub fn kubeconfig(&self) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "default",
            "clusters": [{"name": "cluster", "cluster": {"server": self.server, "certificate-authority-data": base64(&self.ca)}}],
            "users": [{"name": "user", "user": {"token": self.token}}],
            "contexts": [{"name": "default", "context": {"cluster": "cluster", "user": "user"}}],
        })
    }

    fn exchange(&self, method: &str, path: &str, body: Option<&Value>) -> Result<String, Refusal> {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let mut request = ureq::http::Request::builder().method(method).uri(format!("{}{path}", self.address));
        if !self.token.is_empty() {
            request = request.header("Authorization", format!("Bearer {}", self.token));
        }
        let request = request.header("Content-Type", content_type);
        let reply = match body {
            Some(body) => self.agent.run(request.body(body.to_string()).unwrap()),
            None => self.agent.run(request.body(()).unwrap()),
        };
        let failed = |error: ureq::Error| Refusal { status: 0, message: format!("{method} {path}: {error}") };
        let mut reply = reply.map_err(failed)?;
        let text = reply.body_mut().with_config().limit(u64::MAX).read_to_string().map_err(failed)?;
        match reply.status().as_u16() {
            200..300 => Ok(text),
            status => Err(Refusal { status, message: format!("{method} {path}: {text}") }),
        }
    }

    pub fn text(&self, path: &str) -> Result<String, Refusal> {
        self.exchange("GET", path, None)
    }

    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value, Refusal> {
        self.exchange(method, path, body).map(|text| serde_json::from_str(&text).unwrap_or_default())
    }

    pub fn try_get(&self, resource: &str, key: &str) -> Result<Value, Refusal> {
        self.request("GET", &path(resource, key), None)
    }

    /// `null` if there is no such object.
    #[track_caller]
    pub fn get(&self, resource: &str, key: &str) -> Value {
        self.try_get(resource, key).or_else(|no| if no.status == 404 { Ok(Value::Null) } else { Err(no) }).unwrap()
    }

    #[track_caller]
    pub fn has(&self, resource: &str, key: &str) -> bool {
        !self.get(resource, key).is_null()
    }

    /// `scope` is a namespace or empty, and may be followed by `?` and a query.
    pub fn try_list(&self, resource: &str, scope: &str) -> Result<Vec<Value>, Refusal> {
        let (namespace, query) = scope.split_once('?').unwrap_or((scope, ""));
        let mut list = self.request("GET", &format!("{}?{query}", collection(resource, namespace)), None)?;
        Ok(serde_json::from_value(list["items"].take()).unwrap_or_default())
    }

    #[track_caller]
    pub fn list(&self, resource: &str, scope: &str) -> Vec<Value> {
        self.try_list(resource, scope).unwrap()
    }

    /// The events of all namespaces, starting with what exists, until the connection ends.
    pub fn watch(&self, resource: &str) -> impl Iterator<Item = Value> + use<> {
        self.watch_in(resource, "")
    }

    pub fn watch_in(&self, resource: &str, namespace: &str) -> impl Iterator<Item = Value> + use<> {
        let url = format!("{}{}?watch=true&resourceVersion=0", self.address, collection(resource, namespace));
        let request = self.agent.get(url).header("Authorization", format!("Bearer {}", self.token));
        let reply = request.config().timeout_global(None).build().call();
        let lines = reply.into_iter().flat_map(|reply| BufReader::new(reply.into_body().into_reader()).lines());
        lines.map_while(|line| serde_json::from_str(&line.ok()?).ok())
    }

    /// The `apiVersion` may be left out.
    pub fn try_create(&self, object: Value) -> Result<Value, Refusal> {
        self.post(object, "")
    }

    pub fn dry_run(&self, object: Value) -> Result<Value, Refusal> {
        self.post(object, "?dryRun=All")
    }

    fn post(&self, mut object: Value, query: &str) -> Result<Value, Refusal> {
        let resource = resource_of(object.text("/kind"));
        object["apiVersion"] = api_version(&resource).into();
        self.request("POST", &(collection(&resource, object.namespace()) + query), Some(&object))
    }

    #[track_caller]
    pub fn create(&self, object: Value) -> Value {
        self.try_create(object).unwrap()
    }

    /// Creates an object of a kind, with these top-level fields.
    #[track_caller]
    pub fn add(&self, kind: &str, key: &str, mut fields: Value) -> Value {
        let (namespace, name) = key.split_once('/').unwrap_or(("", key));
        crate::merge(&mut fields, json!({"kind": kind, "metadata": {"namespace": namespace, "name": name}}));
        self.create(fields)
    }

    /// Creates the object, or merges it into the one that exists.
    #[track_caller]
    pub fn apply(&self, object: Value) -> Value {
        self.try_apply(object).unwrap()
    }

    pub fn try_apply(&self, object: Value) -> Result<Value, Refusal> {
        match self.try_create(object.clone()) {
            Err(Refusal { status: 409, .. }) => {
                self.try_patch(&resource_of(object.text("/kind")), &object.key(), object.clone())
            }
            result => result,
        }
    }

    /// A merge patch. The key may end in `/status` if it has a namespace.
    pub fn try_patch(&self, resource: &str, key: &str, patch: Value) -> Result<Value, Refusal> {
        self.request("PATCH", &path(resource, key), Some(&patch))
    }

    #[track_caller]
    pub fn patch(&self, resource: &str, key: &str, patch: Value) -> Value {
        self.try_patch(resource, key, patch).unwrap()
    }

    #[track_caller]
    pub fn set_status(&self, resource: &str, key: &str, status: Value) -> Value {
        self.patch(resource, &format!("{key}/status"), json!({"status": status}))
    }

    pub fn try_delete(&self, resource: &str, key: &str) -> Result<Value, Refusal> {
        self.request("DELETE", &path(resource, key), None)
    }

    #[track_caller]
    pub fn delete(&self, resource: &str, key: &str) {
        self.try_delete(resource, key).unwrap();
    }
}
