//! An etcd that several API servers can share, each under its own prefix.

use std::{
    collections::BTreeSet,
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{Api, Json, Process, base64, free_port, scratch_dir, tool, until};

pub struct Etcd {
    pub url: String,
    peer: String,
    process: Mutex<Option<Process>>,
}

pub static SHARED: LazyLock<Arc<Etcd>> = LazyLock::new(start);

pub fn start() -> Arc<Etcd> {
    let [url, peer] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
    Arc::new(Etcd { process: Mutex::new(Some(run(&url, &peer))), url, peer })
}

fn run(url: &str, peer: &str) -> Process {
    let mut command = tool("etcd");
    command.arg("--data-dir").arg(scratch_dir("etcd-data")).args([
        "--unsafe-no-fsync",
        "--quota-backend-bytes=8000000000",
        &format!("--listen-client-urls={url}"),
        &format!("--advertise-client-urls={url}"),
        &format!("--listen-peer-urls={peer}"),
        &format!("--initial-advertise-peer-urls={peer}"),
        &format!("--initial-cluster=default={peer}"),
    ]);
    let mut process = Process::start("etcd", &mut command);
    until("etcd answers", || {
        process.assert_running();
        Api::plain(url).text("/health").is_ok()
    });
    process
}

fn under(prefix: &str) -> Value {
    json!({"key": base64(format!("{prefix}/")), "range_end": base64(format!("{prefix}0"))})
}

impl Etcd {
    fn call(&self, path: &str, body: Value) -> Value {
        Api::plain(&self.url).request("POST", &format!("/v3/kv/{path}"), Some(&body)).unwrap()
    }

    /// Starts again with no data, and from the first revision.
    pub fn wipe(&self) {
        let mut process = self.process.lock();
        process.take();
        *process = Some(run(&self.url, &self.peer));
    }

    pub fn keys(&self, prefix: &str) -> BTreeSet<String> {
        let mut range = under(prefix);
        range["keys_only"] = true.into();
        self.call("range", range).items("/kvs").iter().map(|entry| entry.decoded("/key")).collect()
    }

    /// The keys under a prefix, without it, and their values in base64.
    pub fn entries(&self, prefix: &str) -> Vec<(String, String)> {
        let entry = |entry: &Value| (entry.decoded("/key")[prefix.len()..].to_owned(), entry.text("/value").to_owned());
        self.call("range", under(prefix)).items("/kvs").iter().map(entry).collect()
    }

    /// Takes what [`Etcd::entries`] gives.
    pub fn put(&self, prefix: &str, entries: &[(String, String)]) {
        for (key, value) in entries {
            self.call("put", json!({"key": base64(format!("{prefix}{key}")), "value": value}));
        }
    }

    pub fn delete(&self, keys: &[&String]) {
        for batch in keys.chunks(100) {
            let deletes: Value = batch.iter().map(|key| json!({"requestDeleteRange": {"key": base64(key)}})).collect();
            self.call("txn", json!({"success": deletes}));
        }
    }
}
