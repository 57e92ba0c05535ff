//! A watched collection, so that waiting for it puts no load on the API server.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use bed::{Api, Json as _};
use parking_lot::Mutex;
use serde_json::Value;

#[derive(Clone)]
pub struct Entry {
    pub uid: String,
    /// The spec, or whichever part is mirrored.
    pub spec: String,
    /// When this UID and spec were first seen.
    pub since: Instant,
}

/// By `namespace/name`. The watch ends once every clone is dropped.
#[derive(Clone)]
pub struct Mirror(Arc<Mutex<HashMap<String, Entry>>>);

impl Mirror {
    /// `on_new` hears of each object once.
    pub fn start(api: &Api, resource: &'static str, on_new: impl Fn(&Self, &Value) + Send + 'static) -> Self {
        Self::of_part(api, resource, "/spec", on_new)
    }

    /// Keeps the part at this JSON pointer in place of the spec.
    pub fn of_part(
        api: &Api,
        resource: &'static str,
        part: &'static str,
        on_new: impl Fn(&Self, &Value) + Send + 'static,
    ) -> Self {
        let (mirror, api) = (Self(Arc::default()), api.clone());
        let entries = Arc::downgrade(&mirror.0);
        std::thread::spawn(move || {
            while entries.strong_count() > 0 {
                for event in api.watch(resource) {
                    let Some(mirror) = entries.upgrade().map(Self) else { return };
                    if mirror.take_in(&event, part) {
                        on_new(&mirror, &event["object"]);
                    }
                }
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        mirror
    }

    /// Returns whether the object is new.
    fn take_in(&self, event: &Value, part: &str) -> bool {
        let (object, mut entries) = (&event["object"], self.0.lock());
        let old = entries.remove(&object.key());
        if !matches!(event.text("/type"), "ADDED" | "MODIFIED") {
            return false;
        }
        let new = Entry { uid: object.uid().to_owned(), spec: object.at(part).to_string(), since: Instant::now() };
        let old = old.filter(|old| old.uid == new.uid);
        let is_new = old.is_none();
        entries.insert(object.key(), old.filter(|old| old.spec == new.spec).unwrap_or(new));
        is_new
    }

    pub fn holds(&self, object: &Value) -> bool {
        self.0.lock().get(&object.key()).is_some_and(|entry| entry.uid == object.uid())
    }

    /// Since when the object's spec has had the text, if it has.
    pub fn has_had(&self, key: &str, text: &str) -> Option<Instant> {
        self.0.lock().get(key).filter(|entry| entry.spec.contains(text)).map(|entry| entry.since)
    }
}
