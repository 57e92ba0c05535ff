//! Reads through kube's `Api`, and sends writes that were planned as data. Every error names its request.

use std::{fmt::Debug, time::Duration};

use http::header;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec},
    authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec},
};
use kube::{
    Api, Resource,
    api::{DynamicObject, GetParams, ListParams, ObjectList, Patch, PatchParams, PostParams},
    core::{ClusterResourceScope, NamespaceResourceScope, Request},
};
use prometheus_client::metrics::histogram::Histogram;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    error::{Fault, REQUEST_TIMEOUT, RequestError},
    layers::{self, Downstream, WriteFence},
    lean::Lean,
};
use crate::api::{Key, Kind, OPERATOR, ObjectExt, ObjectId, Verb, Write};

const PAGE_SIZE: u32 = 250;

/// A client without our layers. Nothing is sent yet.
pub fn connect(mut config: kube::Config) -> Result<kube::Client, kube::Error> {
    // kube would retry for minutes. A failed reconcile is retried instead, from a fresh view.
    config.default_retry = false;
    config.connect_timeout = Some(REQUEST_TIMEOUT);
    // Just longer than a silent watch lasts, so that a list cannot hang for ever.
    config.read_timeout = Some(Duration::from_secs(310));
    let agent = concat!("fleet-agent-operator/", env!("CARGO_PKG_VERSION"));
    config.headers.push((header::USER_AGENT, header::HeaderValue::from_static(agent)));
    config.try_into()
}

/// A type for which there is an `Api`.
pub trait Readable:
    Resource<DynamicType = (), Scope: Scope> + Clone + Debug + DeserializeOwned + Send + 'static
{
}

impl<K: Resource<DynamicType = (), Scope: Scope> + Clone + Debug + DeserializeOwned + Send + 'static> Readable for K {}

/// kube has one constructor for each scope. An empty namespace means all.
pub trait Scope: Sized {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: &kube::Client, _namespace: &str) -> Api<K> {
        Api::all(client.clone())
    }
}

impl Scope for ClusterResourceScope {}

impl Scope for NamespaceResourceScope {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: &kube::Client, namespace: &str) -> Api<K> {
        path_segment(namespace).map_or_else(|| Api::all(client.clone()), |it| Api::namespaced(client.clone(), it))
    }
}

/// kube escapes a name but not a namespace, and both come from users and from clusters.
fn path_segment(namespace: &str) -> Option<&str> {
    (!namespace.is_empty()).then(|| if crate::fleet::names::is_dns_label(namespace) { namespace } else { "-" })
}

#[derive(Clone, Copy, Default)]
pub struct Selector<'a> {
    /// Empty for all namespaces.
    pub namespace: &'a str,
    pub labels: &'a str,
    pub fields: &'a str,
}

impl Selector<'_> {
    pub(super) fn params(self) -> ListParams {
        let [label_selector, field_selector] =
            [self.labels, self.fields].map(|text| (!text.is_empty()).then(|| text.to_owned()));
        ListParams { label_selector, field_selector, limit: Some(PAGE_SIZE), ..ListParams::default() }
    }
}

#[derive(Clone)]
pub struct Client {
    base: kube::Client,
    layered: kube::Client,
}

impl Client {
    /// Without a fence it can always write, as whoever manages the Leases must.
    pub fn management(base: kube::Client, fence: Option<WriteFence>) -> Self {
        Self { layered: layers::wrap(base.clone(), fence, None), base }
    }

    /// For one check of a cluster that we do not trust.
    pub fn downstream(base: kube::Client, fence: WriteFence, latency: Histogram) -> Self {
        Self { layered: layers::wrap(base.clone(), Some(fence), Some(Downstream::new(latency))), base }
    }

    /// For a cache, whose watch has no deadline.
    pub(super) fn for_watches<K: Readable>(&self, namespace: &str) -> Api<Lean<K>> {
        K::Scope::api(&self.base, namespace)
    }

    pub async fn get<K: Readable>(&self, key: &Key) -> Result<Option<K>, RequestError> {
        let reply = K::Scope::api::<Lean<K>>(&self.layered, key.namespace()).get(key.name()).await.map_err(Fault::from);
        let expected =
            reply.and_then(|Lean(object)| (object.key() == *key).then_some(object).ok_or(Fault::Foreign(200)));
        found(&Kind::of::<K>().id(key), expected)
    }

    /// For a kind that is known only at run time, or that stays JSON.
    pub async fn get_json<T: DeserializeOwned>(&self, id: &ObjectId) -> Result<Option<T>, RequestError> {
        let reply = self.exchange(requests(id).get(id.key.name(), &GetParams::default())).await;
        found(id, reply.and_then(|object| serde_json::from_value(expect(object, id)?).map_err(|_| Fault::Foreign(200))))
    }

    /// The first page of a list that is expected to be short.
    pub async fn list<K: Readable>(&self, selector: Selector<'_>) -> Result<Vec<K>, RequestError> {
        let api = K::Scope::api(&self.layered, selector.namespace);
        Ok(page(&api, Kind::of::<K>(), &selector.params()).await?.into_iter().map(|Lean(object)| object).collect())
    }

    /// Like [`Client::list`], for a kind that is known only at run time.
    pub async fn list_json(&self, kind: Kind, selector: Selector<'_>) -> Result<Vec<Value>, RequestError> {
        let mut items = self.page_json(kind, selector, &selector.params()).await?;
        let types = json!({"apiVersion": kind.api_version(), "kind": kind.name(), "metadata": {"managedFields": null}});
        items.iter_mut().for_each(|item| crate::json::merge(item, &types));
        Ok(items)
    }

    /// Fails if the kind is not served, or we may not list it.
    pub async fn check_access(&self, kind: Kind, selector: Selector<'_>) -> Result<(), RequestError> {
        self.page_json(kind, selector, &selector.params().limit(1)).await.map(drop)
    }

    async fn page_json(
        &self,
        kind: Kind,
        selector: Selector<'_>,
        params: &ListParams,
    ) -> Result<Vec<Value>, RequestError> {
        let reply = self.exchange(requests(&kind.named(selector.namespace, "")).list(params)).await;
        let page =
            reply.and_then(|page| serde_json::from_value::<ObjectList<Value>>(page).map_err(|_| Fault::Foreign(200)));
        page.map(|page| page.items).map_err(|fault| RequestError { request: format!("list {}", kind.plural()), fault })
    }

    /// Every page of a list, keeping only what `keep` makes of each object.
    pub async fn list_all<K: Readable, T>(
        &self,
        selector: Selector<'_>,
        keep: impl Fn(K) -> Option<T>,
    ) -> Result<Vec<T>, RequestError> {
        let (api, mut params, mut all) = (K::Scope::api(&self.layered, selector.namespace), selector.params(), vec![]);
        loop {
            let page = page(&api, Kind::of::<K>(), &params).await?;
            all.extend(page.items.into_iter().filter_map(|Lean(object)| keep(object)));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    /// Returns the object as stored, or `null` after a delete. Deleting what is gone succeeds.
    pub async fn send(&self, write: &Write) -> Result<Value, RequestError> {
        self.write(write, false).await
    }

    pub async fn dry_run(&self, write: &Write) -> Result<Value, RequestError> {
        self.write(write, true).await
    }

    /// Whether the API server would let the holder of a token in. Nothing is stored, but a token that
    /// is accepted counts as used from then on.
    pub async fn accepts_token(&self, token: &str) -> Result<bool, RequestError> {
        let spec = TokenReviewSpec { token: token.to_owned().into(), ..Default::default() };
        self.review(TokenReview { spec, ..Default::default() }, |it| Some(it.status?.authenticated == Some(true))).await
    }

    /// Whether we may do this to the kind, in all namespaces.
    pub async fn may(&self, verb: &str, kind: Kind) -> Result<bool, RequestError> {
        let [verb, group, resource] = [verb, kind.group(), &kind.plural()].map(|text| Some(text.to_owned()));
        let resource_attributes = Some(ResourceAttributes { verb, group, resource, ..Default::default() });
        let spec = SelfSubjectAccessReviewSpec { resource_attributes, ..Default::default() };
        self.review(SelfSubjectAccessReview { spec, ..Default::default() }, |it| Some(it.status?.allowed)).await
    }

    /// As a dry run, a review passes the fence, and is no write in an audit log.
    async fn review<K>(&self, review: K, answer: fn(K) -> Option<bool>) -> Result<bool, RequestError>
    where
        K: Readable + serde::Serialize,
    {
        let params = PostParams { dry_run: true, ..PostParams::default() };
        let reply = Api::all(self.layered.clone()).create(&params, &review).await.map_err(Fault::from);
        let request = format!("create {}", <K as Resource>::kind(&()));
        reply.and_then(|it| answer(it).ok_or(Fault::Foreign(200))).map_err(|fault| RequestError { request, fault })
    }

    async fn write(&self, write: &Write, dry_run: bool) -> Result<Value, RequestError> {
        let (requests, name, field_manager) = (requests(&write.id), write.id.key.name(), Some(OPERATOR.to_owned()));
        let post = PostParams { dry_run, field_manager: field_manager.clone() };
        let params = PatchParams { dry_run, field_manager, ..PatchParams::default() };
        let create = |object: &Value| self.exchange(requests.create(&post, object.to_string().into()));
        let patch = |patch: &Value| self.exchange(requests.patch(name, &params, &Patch::Merge(patch)));
        let reply = match &write.verb {
            Verb::Create(object) => create(object).await,
            Verb::Upsert(object) => match create(object).await {
                Err(Fault::Status { code: 409, .. }) => patch(object).await,
                reply => reply,
            },
            Verb::Patch(changes) => patch(changes).await,
            Verb::PatchStatus(changes) => {
                self.exchange(requests.patch_subresource("status", name, &params, &Patch::Merge(changes))).await
            }
            Verb::Delete(options) => {
                let mut request = requests.delete(name, &kube::api::DeleteParams { dry_run, ..options.clone() });
                // kube says it in the body alone, where neither the fence nor a proxy looks.
                if let Some(request) = request.as_mut().ok().filter(|_| dry_run) {
                    *request.uri_mut() = format!("{}?dryRun=All", request.uri().path()).parse().unwrap_or_default();
                }
                match self.exchange(request).await {
                    Ok(Value::Object(_)) | Err(Fault::Status { code: 404, .. }) => return Ok(Value::Null),
                    failure => failure,
                }
            }
        };
        let stored = reply.and_then(|object| expect(object, &write.id));
        stored.map_err(|fault| RequestError { request: write.to_string(), fault })
    }

    async fn exchange(&self, request: Built) -> Result<Value, Fault> {
        Ok(self.layered.request::<Lean<Value>>(request.map_err(kube::Error::BuildRequest)?).await?.0)
    }
}

type Built = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

fn requests(id: &ObjectId) -> Request {
    Request::new(DynamicObject::url_path(&id.kind.resource(), path_segment(id.key.namespace())))
}

async fn page<K>(api: &Api<K>, kind: Kind, params: &ListParams) -> Result<ObjectList<K>, RequestError>
where
    K: Clone + Debug + DeserializeOwned,
{
    api.list(params)
        .await
        .map_err(|error| RequestError { request: format!("list {}", kind.plural()), fault: error.into() })
}

fn found<T>(id: &ObjectId, reply: Result<T, Fault>) -> Result<Option<T>, RequestError> {
    match reply {
        Ok(object) => Ok(Some(object)),
        Err(Fault::Status { code: 404, .. }) => Ok(None),
        // Our own CRDs may not be installed yet.
        Err(Fault::Foreign(404)) if id.kind.is_ours() => Ok(None),
        Err(fault) => Err(RequestError { request: format!("read {id}"), fault }),
    }
}

fn expect(object: Value, id: &ObjectId) -> Result<Value, Fault> {
    let [namespace, name] = ["namespace", "name"].map(|field| object["metadata"][field].as_str().unwrap_or_default());
    let is_expected = object["kind"] == id.kind.name() && Key::new(namespace, name) == id.key;
    if is_expected { Ok(object) } else { Err(Fault::Foreign(200)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_name_nor_a_namespace_can_leave_its_path_segment() {
        let path = |namespace, name| {
            let request = requests(&Kind::Secret.named(namespace, name)).get(name, &GetParams::default());
            request.ok().map(|request| request.uri().to_string())
        };
        assert_eq!(path("..", "x?y").unwrap(), "/api/v1/namespaces/-/secrets/x%3Fy");
        assert_eq!([path("a", ".."), path("a", "../x"), path("a", "")], [None, None, None]);
    }
}
