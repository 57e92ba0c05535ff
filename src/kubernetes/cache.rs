//! A watched collection that keeps only a slim form of each object.
//!
//! Beyond what a reflector does, it has indexes, tells of objects that vanished during a relist, and takes in the
//! replies to our own writes, so that no reconcile acts on a view older than the last one's work. The cache of a
//! kind that has a `Controller` [keeps its objects](Cache::with_store) in that controller's `Store`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use futures::{StreamExt as _, TryStreamExt as _, future::BoxFuture, stream::BoxStream};
use jiff::Timestamp;
use kube::runtime::{
    reflector::{ObjectRef, Store, store::Writer},
    watcher::Event,
};
use parking_lot::{Mutex, RwLock};
use serde_json::Value;
use tokio::sync::watch;

use super::{
    client::{Client, Readable, Selector},
    error::RequestError,
    lean::Lean,
    watch::watch,
};
use crate::{
    absences::Absences,
    api::{Key, Kind, ObjectExt},
};

/// Hears of each change: the key, the old value and the new one.
type Listener<T> = Box<dyn Fn(&Key, Option<&T>, Option<&T>) + Send + Sync>;
/// Puts an object into a `Store` or takes it out, and returns the store's copy.
type Reflector<T> = Box<dyn Fn(Event<T>) -> Option<Arc<T>> + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    Loading,
    /// The first list has failed so far.
    Failing(String),
    /// The first list has failed because the CRD is not installed.
    NotInstalled(String),
    Loaded,
}

/// One version of an object. `value` is `None` if the object is of no interest, or deleted.
struct Version<T> {
    key: Key,
    revision: u64,
    value: Option<T>,
}

/// Hides the type that a cache watches, so that caches of several kinds can hold the same slim type.
trait Source<T>: Send + Sync {
    fn watch(&self, client: &Client, selector: Selector)
    -> BoxStream<'static, Result<Event<Version<T>>, RequestError>>;
    fn decode(&self, object: &Value) -> Option<Version<T>>;
}

fn version<K: Readable, T>(object: K, slim: fn(K) -> Option<T>) -> Version<T> {
    // A `Store` would panic on an object without a name.
    let has_name = !object.name().is_empty();
    Version { key: object.key().shared(), revision: object.revision(), value: slim(object).filter(|_| has_name) }
}

impl<K: Readable, T: Send + 'static> Source<T> for fn(K) -> Option<T> {
    fn watch(
        &self,
        client: &Client,
        selector: Selector,
    ) -> BoxStream<'static, Result<Event<Version<T>>, RequestError>> {
        let slim = *self;
        let slimmed = move |event| match event {
            Event::Init => Event::Init,
            Event::InitApply(Lean(object)) => Event::InitApply(version(object, slim)),
            Event::InitDone => Event::InitDone,
            Event::Apply(Lean(object)) => Event::Apply(version(object, slim)),
            Event::Delete(Lean(object)) => Event::Delete(version(object, |_| None)),
        };
        watch::<K>(client, selector).map_ok(slimmed).boxed()
    }

    fn decode(&self, object: &Value) -> Option<Version<T>> {
        Some(version(K::deserialize(object).ok()?, *self))
    }
}

pub struct Cache<T> {
    kind: Kind,
    source: Box<dyn Source<T>>,
    /// The namespace, labels and fields of its [`Selector`].
    selector: [String; 3],
    /// The keys under which [`Cache::find`] returns an entry.
    index: fn(&T) -> Vec<Key>,
    /// Copies what only we know from an object's last version to its next.
    carry_over: fn(&mut T, &T),
    reflector: Option<Reflector<T>>,
    content: RwLock<Content<T>>,
    listener: OnceLock<Listener<T>>,
    /// Also notifies on every change of an entry.
    status: watch::Sender<Status>,
    has_failed: AtomicBool,
    /// When it was not up to date.
    pub absences: Mutex<Absences>,
}

struct Content<T> {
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
    origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    List,
    Watch,
    Reply,
}

impl<T: Readable + Sync> Cache<T> {
    pub fn with_store(mut self) -> (Self, Store<T>) {
        let mut writer = Writer::default();
        // The controllers start only once every cache is loaded, so the store need not tell them.
        writer.apply_watcher_event(&Event::InitDone);
        let (store, reader, writer) = (writer.as_reader(), writer.as_reader(), Mutex::new(writer));
        self.reflector = Some(Box::new(move |event| {
            writer.lock().apply_watcher_event(&event);
            if let Event::Apply(object) = &event { reader.get(&ObjectRef::from_obj(object)) } else { None }
        }));
        (self, store)
    }
}

impl<T: Clone + Send + Sync + 'static> Cache<T> {
    /// `slim` cuts an object down. If it gives `None`, nothing is kept.
    pub fn new<K: Readable>(selector: Selector, slim: fn(K) -> Option<T>) -> Self {
        Self {
            kind: Kind::of::<K>(),
            source: Box::new(slim),
            selector: [selector.namespace, selector.labels, selector.fields].map(str::to_owned),
            index: |_| Vec::new(),
            carry_over: |_, _| {},
            reflector: None,
            content: RwLock::new(Content { entries: BTreeMap::new(), index: BTreeSet::new(), position: 0, epoch: 0 }),
            listener: OnceLock::new(),
            status: watch::Sender::new(Status::Loading),
            has_failed: AtomicBool::default(),
            absences: Mutex::new(Absences::from_the_start()),
        }
    }

    pub fn indexed(self, index: fn(&T) -> Vec<Key>) -> Self {
        Self { index, ..self }
    }

    pub fn carrying_over(self, carry_over: fn(&mut T, &T)) -> Self {
        Self { carry_over, ..self }
    }

    pub fn on_change(&self, listener: impl Fn(&Key, Option<&T>, Option<&T>) + Send + Sync + 'static) {
        self.listener.get_or_init(|| Box::new(listener));
    }

    pub fn get(&self, key: &Key) -> Option<Arc<T>> {
        self.content.read().entries.get(key).map(|entry| entry.value.clone())
    }

    /// Zero if there is no such entry.
    pub fn revision(&self, key: &Key) -> u64 {
        self.content.read().entries.get(key).map_or(0, |entry| entry.revision)
    }

    /// For a write to an object that may have been replaced since it was looked up.
    pub fn revision_if(&self, key: &Key, is_the_same: impl Fn(&T) -> bool) -> Option<u64> {
        self.content.read().entries.get(key).filter(|entry| is_the_same(&entry.value)).map(|entry| entry.revision)
    }

    pub fn find(&self, index_key: &Key) -> Vec<(Key, Arc<T>)> {
        let content = self.content.read();
        let keys = content.indexed(index_key);
        keys.filter_map(|key| Some((key.clone(), content.entries.get(key)?.value.clone()))).collect()
    }

    pub fn count(&self, index_key: &Key) -> usize {
        self.content.read().indexed(index_key).count()
    }

    pub fn in_namespace(&self, namespace: &str) -> Vec<Arc<T>> {
        let content = self.content.read();
        let entries = content.entries.range(Key::new(namespace, "")..);
        entries.take_while(|(key, _)| key.namespace() == namespace).map(|(_, entry)| entry.value.clone()).collect()
    }

    pub fn len(&self) -> usize {
        self.content.read().entries.len()
    }

    /// In the order of their keys.
    pub fn values(&self) -> Vec<Arc<T>> {
        self.content.read().entries.values().map(|entry| entry.value.clone()).collect()
    }

    /// Waits until the entry satisfies the condition.
    pub async fn wait_for(&self, key: &Key, condition: impl Fn(Option<&T>) -> bool) {
        let _ = self.status.subscribe().wait_for(|_| condition(self.get(key).as_deref())).await;
    }

    fn handle(&self, event: Event<Version<T>>) {
        match event {
            Event::Init => {
                let mut content = self.content.write();
                (content.epoch, content.position) = (content.epoch.wrapping_add(1), 0);
            }
            Event::InitApply(version) => self.apply(version, Origin::List),
            Event::InitDone => {
                let content = self.content.read();
                let vanished = content.entries.iter().filter(|(_, entry)| entry.epoch != content.epoch);
                let vanished: Vec<Key> = vanished.map(|(key, _)| key.clone()).collect();
                drop(content);
                vanished
                    .into_iter()
                    .for_each(|key| self.apply(Version { key, revision: 0, value: None }, Origin::List));
                self.absences.lock().end(Timestamp::now());
                self.status.send_replace(Status::Loaded);
            }
            Event::Apply(version) | Event::Delete(version) => self.apply(version, Origin::Watch),
        }
    }

    fn apply(&self, Version { key, revision, mut value }: Version<T>, origin: Origin) {
        let mut content = self.content.write();
        let known = content.entries.get(&key).map_or(0, |entry| entry.revision);
        // A list is taken as it comes, because a restored etcd counts again from a lower revision.
        let is_stale = match origin {
            Origin::List => false,
            Origin::Watch => revision < known || (value.is_some() && revision == known),
            Origin::Reply => revision <= known.max(content.position),
        };
        if origin != Origin::Reply {
            content.position = content.position.max(revision);
        }
        if is_stale {
            return;
        }
        let old = content.entries.remove(&key).map(|entry| entry.value);
        if let Some(old) = &old {
            for index_key in (self.index)(old) {
                content.index.remove(&(index_key, key.clone()));
            }
            value.iter_mut().for_each(|value| (self.carry_over)(value, old));
        }
        let new = match (&self.reflector, value) {
            (Some(reflect), Some(value)) => reflect(Event::Apply(value)),
            (Some(reflect), None) => old.as_deref().and_then(|old| reflect(Event::Delete(old.clone()))),
            (None, value) => value.map(Arc::new),
        };
        if let Some(value) = &new {
            let epoch = content.epoch;
            content.index.extend((self.index)(value).into_iter().map(|index_key| (index_key.shared(), key.clone())));
            content.entries.insert(key.clone(), Entry { value: value.clone(), revision, epoch, origin });
        }
        drop(content);
        if (new.is_some() && revision != known) || old.is_some() != new.is_some() {
            self.status.send_modify(|_| {});
            self.listener.get().inspect(|listener| listener(&key, old.as_deref(), new.as_deref()));
        }
    }

    /// An object that we wrote during a list, and that was deleted before the server made the list, is in no event.
    async fn confirm_replies(&self, client: &Client) {
        let unconfirmed: Vec<(Key, u64)> = {
            let content = self.content.read();
            let replies =
                content.entries.iter().filter(|(_, it)| (it.origin, it.epoch) == (Origin::Reply, content.epoch));
            replies.map(|(key, entry)| (key.clone(), entry.revision)).collect()
        };
        for (key, revision) in unconfirmed {
            match client.get_json::<Value>(&self.kind.id(&key)).await {
                Ok(None) => self.apply(Version { key, revision, value: None }, Origin::Watch),
                Ok(Some(_)) => {}
                // The watch waits meanwhile.
                Err(_) => return,
            }
        }
    }

    fn report(&self, error: &RequestError) {
        let message = match error.code() {
            _ if error.is_unknown_kind() => {
                format!("cannot watch {}: the kind is not known. Install its CRD.", self.kind.plural())
            }
            Some(401 | 403) => format!("{error}. Check the credentials and their RBAC."),
            _ => format!("{error}."),
        };
        tracing::warn!("{message}");
        self.absences.lock().begin(Timestamp::now());
        self.has_failed.store(true, Ordering::Relaxed);
        if *self.status.borrow() != Status::Loaded {
            let is_unknown = error.is_unknown_kind();
            self.status.send_replace(if is_unknown { Status::NotInstalled(message) } else { Status::Failing(message) });
        }
    }
}

/// What all caches have in common, whatever they hold.
pub trait AnyCache: Send + Sync {
    fn kind(&self) -> Kind;

    fn contains(&self, key: &Key) -> bool;

    /// Keeps the cache up to date, for ever.
    fn run(&self, client: &Client) -> BoxFuture<'_, ()>;

    fn status(&self) -> watch::Receiver<Status>;

    /// Whether a list or watch has failed since the last call.
    fn take_failure(&self) -> bool;

    fn selector(&self) -> Selector<'_>;

    /// Takes in the reply to a request, so that we do not act on a view older than our own write.
    fn note(&self, object: &Value);

    /// Takes in an object whatever its revision, such as one that a user proposes.
    fn assume(&self, object: &Value);
}

impl<T> Content<T> {
    fn indexed<'a>(&'a self, index_key: &'a Key) -> impl Iterator<Item = &'a Key> {
        let pairs = self.index.range((index_key.clone(), Key::default())..);
        pairs.take_while(move |(other, _)| other == index_key).map(|(_, key)| key)
    }
}

impl<T: Clone + Send + Sync + 'static> AnyCache for Cache<T> {
    fn kind(&self) -> Kind {
        self.kind
    }

    fn contains(&self, key: &Key) -> bool {
        self.get(key).is_some()
    }

    fn run(&self, client: &Client) -> BoxFuture<'_, ()> {
        let (mut events, client) = (self.source.watch(client, self.selector()), client.clone());
        Box::pin(async move {
            while let Some(event) = events.next().await {
                if matches!(event, Ok(Event::InitDone)) {
                    self.confirm_replies(&client).await;
                }
                event.map_or_else(|error| self.report(&error), |event| self.handle(event));
            }
        })
    }

    fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    fn take_failure(&self) -> bool {
        self.has_failed.swap(false, Ordering::Relaxed)
    }

    fn selector(&self) -> Selector<'_> {
        let [namespace, labels, fields] = &self.selector;
        Selector { namespace, labels, fields }
    }

    fn note(&self, object: &Value) {
        self.source.decode(object).into_iter().for_each(|version| self.apply(version, Origin::Reply));
    }

    fn assume(&self, object: &Value) {
        self.source.decode(object).into_iter().for_each(|version| self.apply(version, Origin::List));
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Namespace;

    use super::*;

    fn object(name: &str, revision: u64) -> Version<Namespace> {
        let mut metadata = Key::global(name).metadata();
        metadata.resource_version = Some(revision.to_string());
        version(Namespace { metadata, ..Namespace::default() }, Some)
    }

    fn deletion(name: &str, revision: u64) -> Event<Version<Namespace>> {
        Event::Delete(Version { value: None, ..object(name, revision) })
    }

    fn cache() -> (Cache<Namespace>, Store<Namespace>) {
        Cache::new(Selector::default(), Some).indexed(|_| vec![Key::global("all")]).with_store()
    }

    #[test]
    fn a_lagging_watch_does_not_undo_our_own_write() {
        let (cache, store) = cache();
        cache.apply(object("a", 9), Origin::Reply);
        cache.handle(Event::Apply(object("a", 7)));
        cache.handle(deletion("a", 8));
        assert_eq!(store.state().iter().map(|object| object.revision()).collect::<Vec<_>>(), [9]);
    }

    #[test]
    fn an_object_without_a_name_is_left_out() {
        let (cache, store) = cache();
        cache.assume(&serde_json::json!({"metadata": {}}));
        cache.assume(&serde_json::json!({"metadata": {"namespace": "a/b"}}));
        assert!(cache.values().is_empty() && store.is_empty());
    }

    #[test]
    fn a_late_reply_does_not_bring_back_a_deleted_object() {
        let (cache, store) = cache();
        cache.handle(deletion("a", 8));
        cache.apply(object("a", 7), Origin::Reply);
        assert!(cache.values().is_empty() && store.is_empty());
    }

    #[test]
    fn a_relist_announces_what_vanished_and_accepts_lower_revisions() {
        let ((cache, store), heard) = (cache(), Arc::new(Mutex::new(Vec::new())));
        cache.handle(Event::Apply(object("gone", 50)));
        cache.handle(Event::Apply(object("restored", 51)));
        let log = heard.clone();
        cache.on_change(move |key, _, new| log.lock().push((key.to_string(), new.map(ObjectExt::revision))));
        for event in [Event::Init, Event::InitApply(object("restored", 3)), Event::InitDone] {
            cache.handle(event);
        }
        assert_eq!(*heard.lock(), [("restored".to_owned(), Some(3)), ("gone".to_owned(), None)]);
        assert_eq!((cache.find(&Key::global("all")).len(), store.len()), (1, 1));
    }
}
