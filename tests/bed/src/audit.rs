//! What an API server's audit log says that a user did.

use std::{
    fmt,
    fs::File,
    io::{Read as _, Seek as _, SeekFrom},
    path::{Path, PathBuf},
};

use serde_json::Value;

use crate::Json;

pub const POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived, ResponseStarted]
rules:
- level: Metadata
  users: [operator, second-operator, fleet]
";

#[derive(Clone, PartialEq)]
pub struct Request {
    pub user: String,
    pub verb: String,
    /// With its subresource, such as `clusters/status`.
    pub resource: String,
    pub namespace: String,
    pub name: String,
    pub code: u64,
    pub is_dry_run: bool,
    pub received: jiff::Timestamp,
}

impl Request {
    /// Refused writes count too. Leases do not.
    pub fn is_write(&self) -> bool {
        !matches!(&*self.verb, "get" | "list" | "watch") && !self.is_dry_run && self.resource != "leases"
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}/{} ({})", self.verb, self.resource, self.namespace, self.name, self.code)
    }
}

/// The log from some moment on.
#[derive(Clone)]
pub struct Audit {
    file: PathBuf,
    start: u64,
}

impl Audit {
    pub(crate) fn from_now(file: &Path) -> Self {
        Self { file: file.to_owned(), start: file.metadata().map_or(0, |metadata| metadata.len()) }
    }

    pub fn all(&self) -> Vec<Request> {
        let (mut file, mut text) = (File::open(&self.file).unwrap(), String::new());
        file.seek(SeekFrom::Start(self.start)).unwrap();
        file.read_to_string(&mut text).unwrap();
        let request = |event: Value| Request {
            user: event.text("/user/username").to_owned(),
            verb: event.text("/verb").to_owned(),
            resource: format!("{}/{}", event.text("/objectRef/resource"), event.text("/objectRef/subresource"))
                .trim_end_matches('/')
                .to_owned(),
            namespace: event.text("/objectRef/namespace").to_owned(),
            name: event.text("/objectRef/name").to_owned(),
            code: event.at("/responseStatus/code").as_u64().unwrap_or_default(),
            is_dry_run: event.text("/requestURI").contains("dryRun=All"),
            received: event.text("/requestReceivedTimestamp").parse().unwrap(),
        };
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).map(request).collect()
    }

    pub fn by(&self, user: &str) -> Vec<Request> {
        self.all().into_iter().filter(|request| request.user == user).collect()
    }

    /// The operator's writes.
    pub fn writes(&self) -> Vec<Request> {
        self.by("operator").into_iter().filter(Request::is_write).collect()
    }

    /// The operator's writes to a resource, or in a namespace.
    pub fn writes_to(&self, place: &str) -> Vec<Request> {
        self.writes().into_iter().filter(|write| write.resource == place || write.namespace == place).collect()
    }

    /// The operator's accepted writes, each as `verb resource name`.
    pub fn changes(&self) -> Vec<String> {
        let accepted = self.writes().into_iter().filter(|write| write.code < 300);
        accepted.map(|write| format!("{} {} {}", write.verb, write.resource, write.name)).collect()
    }
}
