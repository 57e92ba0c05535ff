//! Credential plugins, as EKS, GKE and AKS need, by client-go's protocol.
//!
//! kube would block a thread on one, with no deadline, and run it again for each client.

use std::{
    collections::HashMap,
    io::{ErrorKind, IsTerminal as _},
    process::Stdio,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};
use tokio::{io::AsyncReadExt as _, process::Command, sync::Semaphore};

use crate::{
    json,
    kubernetes::{
        error::{REQUEST_TIMEOUT, Refusal},
        kubeconfig::{Cluster, Exec, Origin, User},
    },
    problem::printable,
};

const MAX_OUTPUT_BYTES: u64 = 256 << 10;
/// The `aws` command takes about 100 MiB, and the chart's limit is 512.
static RUNNING: Semaphore = Semaphore::const_new(4);
/// Plugins that have failed may hang again, so they leave half of the places to the others.
static RETRYING: Semaphore = Semaphore::const_new(2);
/// Credentials that nobody has asked for in this time belong to a Cluster that is gone.
const UNUSED: Duration = Duration::from_hours(24);
/// Those who waited for a run that failed share its failure.
const FAILURE_STANDS: Duration = Duration::from_secs(1);

/// The last run of one plugin. It is locked during the next.
type LastRun = Arc<tokio::sync::Mutex<Option<(Result<Login, Refusal>, Instant)>>>;

/// By a hash of all that a plugin is given, with the time of the last use.
static RUNS: LazyLock<parking_lot::Mutex<Runs>> = LazyLock::new(Default::default);
type Runs = HashMap<Vec<u8>, (LastRun, Instant)>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecCredential {
    api_version: String,
    status: Credentials,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Credentials {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
    #[serde(skip)]
    is_refused: AtomicBool,
}

/// What a plugin has printed. It serves until it expires or gets a 401.
#[derive(Clone)]
pub struct Login(Arc<Credentials>);

impl Login {
    pub fn is_valid(&self) -> bool {
        !self.0.is_refused.load(Ordering::Relaxed)
            && self.0.expiration_timestamp.is_none_or(|end| end > Timestamp::now())
    }

    pub fn refused(&self) {
        self.0.is_refused.store(true, Ordering::Relaxed);
    }
}

pub struct Plugin {
    exec: Exec,
    /// For `KUBERNETES_EXEC_INFO`.
    request: Value,
    /// Then it may talk to the user, who may take their time.
    is_ours: bool,
    is_interactive: bool,
}

impl Plugin {
    pub fn new(exec: Exec, cluster: &Cluster, origin: Origin) -> Self {
        let is_ours = origin != Origin::Secret;
        let is_interactive = is_ours && exec.interactive_mode != "Never" && std::io::stdin().is_terminal();
        let mut spec = json!({"interactive": is_interactive});
        if exec.provide_cluster_info {
            let extension = cluster.extensions.iter().find(|it| it["name"] == "client.authentication.k8s.io/exec");
            spec["cluster"] = json::without_nulls(json!({
                "server": cluster.server,
                "tls-server-name": json::or_null(&*cluster.tls_server_name),
                "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify.then_some(true),
                "certificate-authority-data": json::or_null(BASE64_STANDARD.encode(&cluster.certificate_authority_data)),
                "proxy-url": json::or_null(&*cluster.proxy_url),
                "disable-compression": cluster.disable_compression.then_some(true),
            }));
            spec["cluster"]["config"] = json!(extension.map(|it| &it["extension"]));
        }
        let request = json!({"apiVersion": exec.api_version, "kind": "ExecCredential", "spec": spec});
        Self { exec, request, is_ours, is_interactive }
    }

    /// Puts the plugin's credentials into the user. It runs only if none from an earlier run are valid.
    pub async fn sign_in(&self, user: &mut User) -> Result<Login, Refusal> {
        let login = self.login().await?;
        let Credentials { token, client_certificate_data, client_key_data, .. } = &*login.0;
        user.token = token.clone().unwrap_or_default();
        [user.client_certificate_data, user.client_key_data] =
            [client_certificate_data, client_key_data].map(|pem| pem.clone().unwrap_or_default().into());
        Ok(login)
    }

    async fn login(&self) -> Result<Login, Refusal> {
        let last_run = {
            let mut runs = RUNS.lock();
            runs.retain(|_, (_, used)| used.elapsed() < UNUSED);
            let entry = runs.entry(Sha256::digest(json!([self.exec, self.request, self.is_ours]).to_string()).to_vec());
            entry.and_modify(|(_, used)| *used = Instant::now()).or_insert((Arc::default(), Instant::now())).0.clone()
        };
        let mut last_run = last_run.lock().await;
        match &*last_run {
            Some((Ok(login), _)) if login.is_valid() => Ok(login.clone()),
            Some((Err(refusal), ended)) if ended.elapsed() < FAILURE_STANDS => Err(refusal.clone()),
            last => {
                let is_retry = matches!(last, Some((Err(_), _))) && !self.is_ours;
                let _place = if is_retry { RETRYING.acquire().await.ok() } else { None };
                let result = self.run().await.map_err(|how| {
                    let fault = format!("the kubeconfig's exec command {:?} {how}", printable(&self.exec.command, 100));
                    Refusal::new(fault, "Run it in the operator's container to see why.")
                });
                last_run.insert((result, Instant::now())).0.clone()
            }
        }
    }

    async fn run(&self) -> Result<Login, String> {
        if self.exec.interactive_mode == "Always" && !self.is_interactive {
            return Err("needs a terminal".to_owned());
        }
        // Our own never waits, or others' plugins could cost us the Leases.
        let _place = if self.is_ours { None } else { RUNNING.acquire().await.ok() };
        let deadline = if self.is_ours { Duration::from_mins(5) } else { REQUEST_TIMEOUT };
        let output = match tokio::time::timeout(deadline, self.output()).await {
            Ok(Ok(output)) => output,
            Ok(Err(error)) if error.kind() == ErrorKind::NotFound => {
                return Err(format!("is not installed. {}", printable(&self.exec.install_hint, 300)));
            }
            Ok(Err(error)) => return Err(format!("failed: {error}")),
            Err(_) => return Err(format!("did not end within {deadline:?}")),
        };
        let printed = crate::yaml::parse(&String::from_utf8_lossy(&output)).unwrap_or_default();
        let ExecCredential { api_version, status } =
            serde_json::from_value(printed).map_err(|_| "printed no ExecCredential")?;
        let has = [&status.token, &status.client_certificate_data, &status.client_key_data]
            .map(|field| field.as_ref().is_some_and(|text| !text.is_empty()));
        match has {
            _ if api_version != self.exec.api_version => Err(format!("did not answer in {}", self.exec.api_version)),
            [true, false, false] | [_, true, true] => Ok(Login(Arc::new(status))),
            _ => Err("printed neither a token nor a certificate with its key".to_owned()),
        }
    }

    async fn output(&self) -> std::io::Result<Vec<u8>> {
        let shared_if = |is_shared| if is_shared { Stdio::inherit() } else { Stdio::null() };
        // A container's user has no home. A shared one would let one workspace's plugin leave files for another's.
        let is_homeless = std::env::var_os("HOME").is_none_or(|home| home == "/");
        let home = is_homeless.then(tempfile::tempdir).and_then(Result::ok);
        let mut child = Command::new(&self.exec.command)
            .envs(home.iter().map(|home| ("HOME", home.path())))
            .args(&self.exec.args)
            .envs(self.exec.env.iter().map(|variable| (&variable.name, variable.value.as_deref().unwrap_or_default())))
            .env("KUBERNETES_EXEC_INFO", self.request.to_string())
            .stdin(shared_if(self.is_interactive))
            .stdout(Stdio::piped())
            // It may print secrets, which must not reach our log.
            .stderr(shared_if(self.is_ours))
            .kill_on_drop(true)
            .spawn()?;
        let mut output = Vec::new();
        if let Some(stdout) = child.stdout.take() {
            stdout.take(MAX_OUTPUT_BYTES).read_to_end(&mut output).await?;
        }
        let status = child.wait().await?;
        if status.success() { Ok(output) } else { Err(std::io::Error::other(status.to_string())) }
    }
}
