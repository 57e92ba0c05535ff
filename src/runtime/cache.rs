//! A watched collection that keeps only a projection of each object.
//!
//! kube's reflector would keep whole objects, hold two copies during a relist, and say nothing
//! about objects that vanished meanwhile.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use futures::StreamExt as _;
use kube::{
    Api,
    runtime::{
        WatchStreamExt as _,
        watcher::{self, Event},
    },
};
use parking_lot::RwLock;
use tokio::sync::watch;

use super::{
    client::{Client, Selector},
    error::root_cause,
};
use crate::api::{Key, Kind, RawObject, Watched};

/// Bounds the memory of a list: a page is decoded whole.
const PAGE_SIZE: u32 = 200;

/// Cuts an object down, given what was kept of it before. `None` keeps nothing.
pub type Projection<T> = fn(&RawObject, Option<&T>) -> Option<T>;
/// Hears of each change: the key, the old value and the new one.
type Listener<T> = Box<dyn Fn(&Key, Option<&T>, Option<&T>) + Send + Sync>;

#[derive(Clone, Default)]
pub struct Scope {
    /// Empty for all namespaces.
    pub namespace: String,
    pub labels: Option<&'static str>,
    pub fields: Option<String>,
    pub is_metadata_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    Loading,
    /// The first list has failed so far.
    Failing(String),
    /// The first list has failed because the CRD is not installed.
    NotInstalled(String),
    Loaded,
}

pub struct Cache<T> {
    kind: Kind,
    scope: Scope,
    project: Projection<T>,
    /// The keys under which [`Cache::find`] returns an entry.
    index: fn(&T) -> Vec<Key>,
    store: RwLock<Store<T>>,
    listener: OnceLock<Listener<T>>,
    /// Also notifies on every change of an entry.
    status: watch::Sender<Status>,
    has_failed: AtomicBool,
}

struct Store<T> {
    entries: BTreeMap<Key, Entry<T>>,
    index: BTreeSet<(Key, Key)>,
    /// The revision that the watch has reached.
    position: u64,
    /// Counts lists. An entry of an earlier one has vanished.
    epoch: u32,
}

struct Entry<T> {
    value: Arc<T>,
    revision: u64,
    epoch: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    List,
    Watch,
    Reply,
}

impl<T> Cache<T> {
    pub fn new(kind: Kind, scope: Scope, project: Projection<T>) -> Self {
        let store = Store { entries: BTreeMap::new(), index: BTreeSet::new(), position: 0, epoch: 0 };
        let status = watch::Sender::new(Status::Loading);
        Self {
            kind,
            scope,
            project,
            index: |_| Vec::new(),
            store: RwLock::new(store),
            listener: OnceLock::new(),
            status,
            has_failed: AtomicBool::default(),
        }
    }

    pub fn indexed(self, index: fn(&T) -> Vec<Key>) -> Self {
        Self { index, ..self }
    }

    pub fn on_change(&self, listener: impl Fn(&Key, Option<&T>, Option<&T>) + Send + Sync + 'static) {
        self.listener.get_or_init(|| Box::new(listener));
    }

    pub fn get(&self, key: &Key) -> Option<Arc<T>> {
        self.store.read().entries.get(key).map(|entry| entry.value.clone())
    }

    /// Zero if there is no such entry.
    pub fn revision(&self, key: &Key) -> u64 {
        self.store.read().entries.get(key).map_or(0, |entry| entry.revision)
    }

    pub fn find(&self, index_key: &Key) -> Vec<(Key, Arc<T>)> {
        let store = self.store.read();
        let pairs = store.index.range((index_key.clone(), Key::lowest())..);
        let keys = pairs.take_while(|(other, _)| other == index_key).map(|(_, key)| key);
        keys.filter_map(|key| Some((key.clone(), store.entries.get(key)?.value.clone()))).collect()
    }

    pub fn count(&self, index_key: &Key) -> usize {
        let store = self.store.read();
        store.index.range((index_key.clone(), Key::lowest())..).take_while(|(other, _)| other == index_key).count()
    }

    pub fn in_namespace(&self, namespace: &str) -> Vec<Arc<T>> {
        let store = self.store.read();
        let entries = store.entries.range(Key::new(namespace, "")..);
        entries.take_while(|(key, _)| key.namespace() == namespace).map(|(_, entry)| entry.value.clone()).collect()
    }

    pub fn len(&self) -> usize {
        self.store.read().entries.len()
    }

    pub fn keys(&self) -> Vec<Key> {
        self.store.read().entries.keys().cloned().collect()
    }

    /// Waits until the entry satisfies the condition.
    pub async fn wait_for(&self, key: &Key, condition: impl Fn(Option<&T>) -> bool) {
        let _ = self.status.subscribe().wait_for(|_| condition(self.get(key).as_deref())).await;
    }

    fn apply(&self, raw: &RawObject, origin: Origin, exists: bool) {
        let (key, revision) = (raw.key(), raw.revision());
        let mut store = self.store.write();
        let known = store.entries.get(&key).map_or(0, |entry| entry.revision);
        // A list is taken as it comes, because a restored etcd counts again from a lower revision.
        let is_stale = match origin {
            Origin::List => false,
            Origin::Watch => revision < known || (exists && revision == known),
            Origin::Reply => revision <= known.max(store.position),
        };
        if origin != Origin::Reply {
            store.position = store.position.max(revision);
        }
        if is_stale {
            return;
        }
        let old = self.remove(&mut store, &key);
        let new = exists.then(|| (self.project)(raw, old.as_deref())).flatten().map(Arc::new);
        if let Some(value) = &new {
            let epoch = store.epoch;
            store.index.extend((self.index)(value).into_iter().map(|index_key| (index_key.shared(), key.clone())));
            store.entries.insert(key.clone(), Entry { value: value.clone(), revision, epoch });
        }
        drop(store);
        if revision != known || !exists {
            self.announce(&key, old.as_deref(), new.as_deref());
        }
    }

    fn remove(&self, store: &mut Store<T>, key: &Key) -> Option<Arc<T>> {
        let old = store.entries.remove(key)?.value;
        for index_key in (self.index)(&old) {
            store.index.remove(&(index_key, key.clone()));
        }
        Some(old)
    }

    fn announce(&self, key: &Key, old: Option<&T>, new: Option<&T>) {
        if old.is_none() && new.is_none() {
            return;
        }
        self.status.send_modify(|_| {});
        if let Some(listener) = self.listener.get() {
            listener(key, old, new);
        }
    }

    fn begin_list(&self) {
        let mut store = self.store.write();
        store.epoch = store.epoch.wrapping_add(1);
        store.position = 0;
    }

    fn end_list(&self) {
        let mut store = self.store.write();
        let vanished = store.entries.iter().filter(|(_, entry)| entry.epoch != store.epoch);
        let vanished: Vec<Key> = vanished.map(|(key, _)| key.clone()).collect();
        let removed: Vec<_> = vanished.into_iter().map(|key| (self.remove(&mut store, &key), key)).collect();
        drop(store);
        for (old, key) in removed {
            self.announce(&key, old.as_deref(), None);
        }
        self.status.send_replace(Status::Loaded);
    }

    async fn watch<const METADATA_ONLY: bool>(&self, client: &Client) {
        let api: Api<Watched<METADATA_ONLY>> = match self.scope.namespace.as_str() {
            "" => Api::all_with(client.for_watches(), &self.kind),
            namespace => Api::namespaced_with(client.for_watches(), namespace, &self.kind),
        };
        let config = watcher::Config {
            label_selector: self.scope.labels.map(str::to_owned),
            field_selector: self.scope.fields.clone(),
            page_size: Some(PAGE_SIZE),
            ..watcher::Config::default()
        };
        let mut events = pin!(watcher::watcher(api, config).default_backoff());
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => self.begin_list(),
                Ok(Event::InitApply(object)) => self.apply(&object.0, Origin::List, true),
                Ok(Event::InitDone) => self.end_list(),
                Ok(Event::Apply(object)) => self.apply(&object.0, Origin::Watch, true),
                Ok(Event::Delete(object)) => self.apply(&object.0, Origin::Watch, false),
                Err(error) => self.report(&error),
            }
        }
    }

    fn report(&self, error: &watcher::Error) {
        let (cause, remedy) = match error {
            watcher::Error::InitialListFailed(kube::Error::Api(status)) => match status.code {
                404 => ("the kind is not known".to_owned(), " Install its CRD."),
                401 | 403 => (status.message.clone(), " Check the credentials and their RBAC."),
                _ => (status.message.clone(), ""),
            },
            other => (root_cause(other), ""),
        };
        let message = format!("cannot watch {}: {cause}.{remedy}", self.kind.plural());
        tracing::warn!("{message}");
        self.has_failed.store(true, Ordering::Relaxed);
        if *self.status.borrow() != Status::Loaded {
            let is_unknown =
                matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404);
            self.status.send_replace(if is_unknown { Status::NotInstalled(message) } else { Status::Failing(message) });
        }
    }
}

/// What all caches have in common, whatever they hold.
pub trait AnyCache: Send + Sync {
    fn kind(&self) -> Kind;

    /// Keeps the cache up to date, for ever.
    fn run<'a>(&'a self, client: &'a Client) -> futures::future::BoxFuture<'a, ()>;

    fn status(&self) -> watch::Receiver<Status>;

    /// Whether a list or watch has failed since the last call.
    fn take_failure(&self) -> bool;

    fn selector(&self) -> Selector<'_>;

    /// Takes in the reply to a request, so that we do not act on a view older than our own write.
    fn note(&self, object: &RawObject);

    /// Takes in an object whatever its revision, such as one that a user proposes.
    fn assume(&self, object: &RawObject);
}

impl<T: Send + Sync> AnyCache for Cache<T> {
    fn kind(&self) -> Kind {
        self.kind
    }

    fn run<'a>(&'a self, client: &'a Client) -> futures::future::BoxFuture<'a, ()> {
        match self.scope.is_metadata_only {
            true => Box::pin(self.watch::<true>(client)),
            false => Box::pin(self.watch::<false>(client)),
        }
    }

    fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    fn take_failure(&self) -> bool {
        self.has_failed.swap(false, Ordering::Relaxed)
    }

    fn selector(&self) -> Selector<'_> {
        let Scope { namespace, labels, fields, .. } = &self.scope;
        Selector { namespace, labels: labels.unwrap_or_default(), fields: fields.as_deref().unwrap_or_default() }
    }

    fn note(&self, object: &RawObject) {
        self.apply(object, Origin::Reply, true);
    }

    fn assume(&self, object: &RawObject) {
        self.apply(object, Origin::List, true);
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;
    use serde_json::json;

    use super::*;

    fn object(name: &str, revision: u64) -> RawObject {
        RawObject::from_value(&json!({"metadata": {"name": name, "resourceVersion": revision.to_string()}})).unwrap()
    }

    fn cache() -> Cache<u64> {
        Cache::new(Kind::Namespace, Scope::default(), |raw, _| Some(raw.revision()))
            .indexed(|_| vec![Key::global("all")])
    }

    #[test]
    fn a_lagging_watch_does_not_undo_our_own_write() {
        let cache = cache();
        cache.note(&object("a", 9));
        cache.apply(&object("a", 7), Origin::Watch, true);
        cache.apply(&object("a", 8), Origin::Watch, false);
        assert_eq!(cache.get(&Key::global("a")).as_deref(), Some(&9));
    }

    #[test]
    fn a_late_reply_does_not_bring_back_a_deleted_object() {
        let cache = cache();
        cache.apply(&object("a", 8), Origin::Watch, false);
        cache.note(&object("a", 7));
        assert!(cache.keys().is_empty());
    }

    #[test]
    fn a_relist_announces_what_vanished_and_accepts_lower_revisions() {
        let (cache, heard) = (cache(), Arc::new(Mutex::new(Vec::new())));
        cache.apply(&object("gone", 50), Origin::Watch, true);
        cache.apply(&object("restored", 51), Origin::Watch, true);
        let log = heard.clone();
        cache.on_change(move |key, _, new| log.lock().push((key.to_string(), new.copied())));
        cache.begin_list();
        cache.apply(&object("restored", 3), Origin::List, true);
        cache.end_list();
        assert_eq!(*heard.lock(), [("restored".to_owned(), Some(3)), ("gone".to_owned(), None)]);
        assert_eq!(cache.find(&Key::global("all")).len(), 1);
    }
}
