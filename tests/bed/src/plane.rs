//! One control plane: an API server and a controller manager.

use std::{collections::BTreeSet, fs, ops::Deref, path::PathBuf, process::Command, sync::Arc};

use parking_lot::Mutex;
use serde_json::Value;

use crate::{
    Api, Audit, Json, Process, audit, base64,
    certificates::{Authority, signing_keys},
    etcd::Etcd,
    free_port, resource_of, scratch_dir, tool, until,
};

/// Token, user and group. Only the operator's and Fleet's requests are audited.
const USERS: [(&str, &str, &str); 6] = [
    ("admin", "admin", "system:masters"),
    ("operator", "operator", "operators"),
    ("rotated", "operator", "operators"),
    ("privileged", "operator", "system:masters"),
    ("second-operator", "second-operator", "operators"),
    ("fleet", "fleet", "system:masters"),
];
const CONTROLLERS: &str =
    "serviceaccount,serviceaccount-token,garbagecollector,namespace,deployment,replicaset,statefulset,job";

/// Dereferences to an administrator's client.
pub struct Plane {
    admin: Api,
    dir: PathBuf,
    etcd: Arc<Etcd>,
    prefix: String,
    authorities: [Authority; 2],
    /// Makes this run's tokens unguessable to other users of the machine.
    salt: u64,
    baseline: Mutex<BTreeSet<String>>,
    controllers: Mutex<Option<Process>>,
    server: Mutex<Option<Process>>,
    server_command: Mutex<Command>,
}

impl Deref for Plane {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.admin
    }
}

impl Drop for Plane {
    fn drop(&mut self) {
        self.stop_controllers();
        self.stop_server();
    }
}

/// Where etcd has an object, below a plane's prefix.
fn storage_key(object: &Value) -> String {
    let group = object.text("/apiVersion").split('/').next().filter(|group| group.starts_with("fleet"));
    let folder = group.map(|group| format!("/{group}")).unwrap_or_default();
    format!("{folder}/{}/{}", resource_of(object.text("/kind")), object.key())
}

impl Plane {
    /// `objects` are there from the start, and after each [`Plane::reset`].
    pub(crate) fn start(etcd: Arc<Etcd>, objects: &[Value]) -> Self {
        let (dir, port, authority, salt) = (scratch_dir("plane"), free_port(), Authority::new(), rand::random::<u64>());
        let (certificate, key) = authority.issue("server");
        let (signing_key, verifying_key) = signing_keys();
        let tokens = USERS.map(|(token, user, group)| format!("{token}-{salt},{user},{user},{group}\n")).concat();
        let prefix = format!("/{port}");
        let mut command = tool("kube-apiserver");
        for (flag, content) in [
            ("tls-cert-file", certificate),
            ("tls-private-key-file", key),
            ("client-ca-file", authority.pem()),
            ("service-account-signing-key-file", signing_key),
            ("service-account-key-file", verifying_key),
            ("token-auth-file", tokens),
            ("audit-policy-file", audit::POLICY.to_owned()),
            ("audit-log-path", String::new()),
        ] {
            fs::write(dir.join(flag), content).unwrap();
            command.arg(format!("--{flag}={}", dir.join(flag).display()));
        }
        command.args([
            &format!("--etcd-servers={}", etcd.url),
            &format!("--etcd-prefix={prefix}"),
            &format!("--secure-port={port}"),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://127.0.0.1",
            "--enable-priority-and-fairness=false",
            "--audit-log-maxsize=100000",
            "--etcd-count-metric-poll-period=0",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--feature-gates=MutatingAdmissionPolicy=true,SizeBasedListCostEstimate=false",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        ]);
        let authorities = [authority, Authority::new()];
        let admin = Api::new(
            &format!("https://127.0.0.1:{port}"),
            &(authorities[0].pem() + &authorities[1].pem()),
            &format!("admin-{salt}"),
        );
        let (baseline, controllers, server) = Default::default();
        let plane = Self {
            admin,
            dir,
            etcd,
            prefix,
            authorities,
            salt,
            baseline,
            controllers,
            server,
            server_command: Mutex::new(command),
        };
        plane.start_server();
        plane.install(objects);
        plane.start_controllers();
        until("the controller manager works", || plane.has("serviceaccounts", "kube-system/default"));
        *plane.baseline.lock() = plane.etcd.keys(&plane.prefix);
        plane
    }

    /// Applies objects, and waits until the kinds that they define are served.
    pub fn install(&self, objects: &[Value]) {
        objects.iter().for_each(|object| drop(self.apply(object.clone())));
        for crd in objects.iter().filter(|object| object["kind"] == "CustomResourceDefinition") {
            let (group, version) = (crd.text("/spec/group"), crd.text("/spec/versions/0/name"));
            let path = format!("/apis/{group}/{version}/{}", crd.text("/spec/names/plural"));
            until("the CRD is served", || self.text(&path).is_ok());
        }
    }

    /// A client for `operator`, `second-operator` or `fleet`. `rotated` is the operator with another token,
    /// and `privileged` with every right.
    pub fn user(&self, name: &str) -> Api {
        self.with_token(&format!("{name}-{}", self.salt))
    }

    /// A client certificate and its key.
    pub fn certificate_for(&self, user: &str) -> (String, String) {
        self.authorities[0].issue(user)
    }

    pub fn kubeconfig_file(&self, api: &Api) -> PathBuf {
        let file = scratch_dir("kubeconfig").join("config");
        fs::write(&file, serde_yaml::to_string(&api.kubeconfig()).unwrap()).unwrap();
        file
    }

    /// As the administrator.
    pub fn kubectl(&self, arguments: &[&str]) -> Command {
        let mut kubectl = tool("kubectl");
        kubectl
            .env_clear()
            .env("HOME", scratch_dir("kubectl"))
            .env("KUBECONFIG", self.kubeconfig_file(self))
            .args(arguments);
        kubectl
    }

    pub fn audit(&self) -> Audit {
        Audit::from_now(&self.dir.join("audit-log-path"))
    }

    fn component(&self, name: &str, arguments: &[&str]) -> Process {
        let mut command = tool(name);
        command.arg("--kubeconfig").arg(self.kubeconfig_file(self));
        command.args(["--leader-elect=false", "--secure-port=0", "--kube-api-qps=2000", "--kube-api-burst=4000"]);
        Process::start(name, command.args(arguments))
    }

    pub fn start_controllers(&self) {
        let file = |name| self.dir.join(name).display().to_string();
        let arguments = [
            &format!("--controllers={CONTROLLERS}"),
            &format!("--service-account-private-key-file={}", file("service-account-signing-key-file")),
            &format!("--root-ca-file={}", file("client-ca-file")),
            "--concurrent-namespace-syncs=30",
            "--concurrent-serviceaccount-token-syncs=20",
        ];
        self.controllers.lock().get_or_insert_with(|| self.component("kube-controller-manager", &arguments));
    }

    pub fn stop_controllers(&self) {
        self.controllers.lock().take();
    }

    pub fn start_scheduler(&self) -> Process {
        self.component("kube-scheduler", &[])
    }

    /// Apart from the others, because it watches every kind.
    pub fn start_quota_controller(&self) -> Process {
        self.component("kube-controller-manager", &["--controllers=resourcequota"])
    }

    pub fn start_server(&self) {
        let mut server = self.server.lock();
        let server = server.get_or_insert_with(|| Process::start("kube-apiserver", &mut self.server_command.lock()));
        until("the API server is ready", || {
            server.assert_running();
            self.text("/readyz").is_ok()
        });
    }

    pub fn stop_server(&self) {
        self.server.lock().take();
    }

    /// Restarts the API server and the controller manager, with a change in between.
    fn restart(&self, change: impl FnOnce()) {
        self.stop_controllers();
        self.stop_server();
        change();
        self.start_server();
        self.start_controllers();
    }

    pub fn restart_with(&self, flag: &str) {
        self.server_command.lock().arg(flag);
        self.restart(|| ());
    }

    /// Restarts with a key that none of the tokens issued so far was signed with.
    pub fn replace_signing_key(&self) {
        let (signing_key, verifying_key) = signing_keys();
        self.restart(|| {
            fs::write(self.dir.join("service-account-signing-key-file"), signing_key).unwrap();
            fs::write(self.dir.join("service-account-key-file"), verifying_key).unwrap();
        });
    }

    pub fn verifying_key(&self) -> String {
        fs::read_to_string(self.dir.join("service-account-key-file")).unwrap()
    }

    /// Accepts the tokens of this key too, from the next restart.
    pub fn also_trust(&self, verifying_key: &str) {
        fs::write(self.dir.join("service-account-key-file"), self.verifying_key() + verifying_key).unwrap();
    }

    /// As if it were started from the other's etcd snapshot, under its own address.
    pub fn become_copy_of(&self, other: &Self) {
        self.also_trust(&other.verifying_key());
        self.restart(|| self.etcd.put(&self.prefix, &other.etcd.entries(&other.prefix)));
    }

    pub fn back_up(&self) -> Vec<(String, String)> {
        self.etcd.entries(&self.prefix)
    }

    /// Goes back to a backup, in a new etcd whose revisions are lower. The plane must have that etcd to itself.
    pub fn restore_etcd(&self, backup: &[(String, String)]) {
        self.restart(|| {
            self.etcd.wipe();
            self.etcd.put(&self.prefix, backup);
        });
    }

    /// A second API server on the same etcd, and its URL.
    pub fn start_peer(&self) -> (Process, String) {
        let (mut command, port) = (tool("kube-apiserver"), free_port());
        command.args(self.server_command.lock().get_args()).arg(format!("--secure-port={port}"));
        let (peer, url) = (Process::start("kube-apiserver", &mut command), format!("https://127.0.0.1:{port}"));
        until("the peer is ready", || Api::new(&url, &self.ca, &self.token).text("/readyz").is_ok());
        (peer, url)
    }

    /// Stores objects behind the API server's back, which is the only way to keep their UIDs.
    pub fn restore(&self, objects: &[Value]) {
        let entries: Vec<_> = objects.iter().map(|object| (storage_key(object), base64(object.to_string()))).collect();
        self.restart(|| self.etcd.put(&self.prefix, &entries));
    }

    /// Makes a custom resource older, which the API server does not allow.
    pub fn backdate(&self, mut object: Value, created: jiff::Timestamp) {
        let created = created.strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        crate::merge(
            &mut object,
            serde_json::json!({"metadata": {"creationTimestamp": created, "resourceVersion": null}}),
        );
        self.etcd.put(&self.prefix, &[(storage_key(&object), base64(object.to_string()))]);
        let resource = crate::resource_of(object.text("/kind"));
        until("it is older", || self.get(&resource, &object.key()).text("/metadata/creationTimestamp") == created);
    }

    /// Whether the object is Kubernetes's own, or the test bed's.
    pub fn had_from_the_start(&self, object: &Value) -> bool {
        let key = storage_key(object);
        self.baseline.lock().contains(&format!("{}{key}", self.prefix))
            || key.contains("/kube-")
            || key.contains("/default/")
    }

    /// Restarts with a certificate from the CA that [`Plane::next_ca`] gives. The old CA is then dead.
    pub fn switch_ca(&self) {
        let (certificate, key) = self.authorities[1].issue("server");
        self.restart(|| {
            fs::write(self.dir.join("tls-cert-file"), certificate).unwrap();
            fs::write(self.dir.join("tls-private-key-file"), key).unwrap();
        });
    }

    pub fn first_ca(&self) -> String {
        self.authorities[0].pem()
    }

    /// The bed's own clients trust both.
    pub fn next_ca(&self) -> String {
        self.authorities[1].pem()
    }

    /// Leaves the pods to the garbage collector. A controller that saw a pod go before its owner would
    /// make another, and the next test would count it.
    fn remove_workloads(&self) {
        let keys = |resource| self.etcd.keys(&format!("{}/{resource}", self.prefix));
        self.etcd.delete(&["deployments", "statefulsets", "jobs"].map(keys).iter().flatten().collect::<Vec<_>>());
        let started = std::time::Instant::now();
        until("no controller can make a pod", || {
            if started.elapsed().as_secs() > 1 {
                self.stop_controllers();
            }
            self.controllers.lock().is_none() || (keys("replicasets").is_empty() && keys("pods").is_empty())
        });
    }

    /// Forgets everything since the start. Going behind the API server's back skips finalizers and
    /// takes milliseconds, where a new one would take seconds.
    pub fn reset(&self) {
        self.start_server();
        self.remove_workloads();
        let baseline = self.baseline.lock();
        let started = std::time::Instant::now();
        crate::until_equal(Vec::<String>::new(), || {
            // A controller can go on making objects for one that it has not seen go.
            if started.elapsed().as_secs() > 3 {
                self.stop_controllers();
            }
            let keys = self.etcd.keys(&self.prefix);
            let is_its_own =
                |key: &&String| ["/kube-", "/default/", "/masterleases/"].iter().any(|part| key.contains(part));
            let extra: Vec<&String> = keys.difference(&baseline).filter(|key| !is_its_own(key)).collect();
            self.etcd.delete(&extra);
            extra.into_iter().cloned().collect::<Vec<_>>()
        });
        self.start_controllers();
    }
}
