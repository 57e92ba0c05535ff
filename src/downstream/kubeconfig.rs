//! Kubeconfigs are untrusted: whoever can create a Cluster writes one.
//!
//! Given to kube as it is, one could run a command in our pod, or send our own token file to its
//! server. So a fresh one is built from inline fields only.

use kube::config::{KubeConfigOptions, Kubeconfig as KubeKubeconfig};
use serde_json::{Value, json};

use super::exec::Plugin;
use crate::{
    json::{self, JsonExt},
    limits::KUBECONFIG_BYTES,
    problem::printable,
    runtime::{client::Client, error::root_cause},
    yaml,
};

const CLUSTER_FIELDS: [&str; 5] =
    ["server", "certificate-authority-data", "insecure-skip-tls-verify", "proxy-url", "tls-server-name"];
const USER_FIELDS: [&str; 8] =
    ["token", "client-certificate-data", "client-key-data", "username", "password", "as", "as-groups", "as-uid"];
const SECRET_FIELDS: [&str; 3] = ["/token", "/client-key-data", "/password"];

/// What is wrong with a kubeconfig. It never quotes a secret.
#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    pub fault: String,
    pub remedy: &'static str,
}

fn malformed(fault: impl Into<String>) -> Refusal {
    Refusal { fault: fault.into(), remedy: "Store the output of `kubectl config view --minify --flatten` there." }
}

pub struct Kubeconfig {
    cluster: Value,
    user: Value,
    plugin: Option<Plugin>,
}

impl Kubeconfig {
    pub fn parse(text: &str, allowed_commands: &[String]) -> Result<Self, Refusal> {
        if text.len() > KUBECONFIG_BYTES {
            return Err(malformed(format!("the kubeconfig is larger than {} KiB", KUBECONFIG_BYTES >> 10)));
        }
        let document = yaml::parse(text).map_err(|error| malformed(format!("the kubeconfig is not YAML: {error}")))?;
        let context = match (document.text("/current-context"), document.items("/contexts")) {
            ("", [only]) => &only["context"],
            ("", _) => return Err(malformed("the kubeconfig has no current-context")),
            (name, _) => entry(&document, "context", name)?,
        };
        let cluster = entry(&document, "cluster", context.text("/cluster"))?;
        let user = match context.text("/user") {
            "" => &Value::Null,
            name => entry(&document, "user", name)?,
        };
        refuse_files_and_providers(cluster, user)?;
        let has_scheme = |uri: http::Uri| matches!(uri.scheme_str(), Some("http" | "https"));
        if !cluster.text("/server").parse().is_ok_and(has_scheme) {
            return Err(malformed("the kubeconfig's cluster.server is not an https:// URL"));
        }
        let plugin = Some(&user["exec"]).filter(|exec| !exec.is_null()).map(|exec| Plugin::new(exec, allowed_commands));
        Ok(Self {
            cluster: pick(cluster, &CLUSTER_FIELDS),
            user: pick(user, &USER_FIELDS),
            plugin: plugin.transpose()?,
        })
    }

    pub fn for_token(endpoint: &crate::agent::endpoint::Endpoint, token: &str) -> Self {
        let ca = json::secret_data([("ca", endpoint.ca.as_str())]);
        let cluster = json!({"server": endpoint.url, "certificate-authority-data": ca["ca"]});
        Self { cluster: pick(&cluster, &CLUSTER_FIELDS), user: json!({"token": token}), plugin: None }
    }

    pub fn server(&self) -> &str {
        self.cluster.text("/server")
    }

    #[cfg(any(test, fuzzing))]
    pub fn fields(&self) -> impl Iterator<Item = &str> {
        let kept =
            [&self.cluster, &self.user].into_iter().filter_map(Value::as_object).flat_map(|section| section.keys());
        kept.map(String::as_str).chain(self.plugin.as_ref().map(|_| "exec"))
    }

    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        SECRET_FIELDS.iter().map(|field| self.user.text(field))
    }

    /// The same, trusting the system's roots instead of the embedded CA. `None` if it has none.
    pub fn without_ca(mut self) -> Option<Self> {
        self.cluster.as_object_mut()?.remove("certificate-authority-data")?;
        Some(self)
    }

    /// Builds a client. Nothing is sent yet.
    pub async fn client(&self) -> Result<Client, Refusal> {
        let mut user = self.user.clone();
        if let Some(plugin) = &self.plugin {
            json::merge(&mut user, &plugin.credentials().await?);
        }
        // kube would panic on it.
        if http::HeaderValue::try_from(user.text("/token")).is_err() {
            return Err(Refusal {
                fault: "the kubeconfig's token holds a line break or another control character".to_owned(),
                remedy: "Write the token on one line.",
            });
        }
        let rebuilt = json!({
            "current-context": "only",
            "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
            "clusters": [{"name": "only", "cluster": self.cluster}],
            "users": [{"name": "only", "user": user}],
        });
        let typed: KubeKubeconfig = serde_path_to_error::deserialize(rebuilt)
            .map_err(|error| malformed(format!("the kubeconfig's {} has the wrong type", error.path())))?;
        let unusable =
            |cause: String| malformed(format!("the kubeconfig's certificates, key or proxy are unusable: {cause}"));
        let config = kube::Config::from_custom_kubeconfig(typed, &KubeConfigOptions::default()).await;
        let config = config.map_err(|error| unusable(root_cause(&error)))?;
        // kube's message for an unsupported proxy repeats the URL, with its password.
        if config.proxy_url.as_ref().is_some_and(|url| !matches!(url.scheme_str(), Some("http" | "https" | "socks5"))) {
            return Err(malformed("the kubeconfig's proxy-url must start with http://, https:// or socks5://"));
        }
        Client::new(config).map(Client::untrusted).map_err(|error| unusable(root_cause(&error)))
    }
}

fn entry<'a>(document: &'a Value, kind: &str, name: &str) -> Result<&'a Value, Refusal> {
    let found = document[format!("{kind}s")].items("").iter().find(|entry| entry["name"] == name);
    found
        .map(|entry| &entry[kind])
        .ok_or_else(|| malformed(format!("the kubeconfig has no {kind} {:?}", printable(name, 100))))
}

fn pick(section: &Value, fields: &[&str]) -> Value {
    fields
        .iter()
        .filter(|field| !json::is_empty(&section[**field]))
        .map(|field| (*field, section[*field].clone()))
        .collect()
}

fn refuse_files_and_providers(cluster: &Value, user: &Value) -> Result<(), Refusal> {
    let files =
        [(cluster, "certificate-authority"), (user, "client-certificate"), (user, "client-key"), (user, "tokenFile")];
    if let Some((_, field)) = files.iter().find(|(section, field)| !json::is_empty(&section[field])) {
        return Err(Refusal {
            fault: format!("the kubeconfig's {field} names a file, and files are never read"),
            remedy: "Put the data inline, as `kubectl config view --minify --flatten` does.",
        });
    }
    if !json::is_empty(&user["auth-provider"]) {
        return Err(Refusal {
            fault: "the kubeconfig's auth-provider is not allowed".to_owned(),
            remedy: "Use a token or a client certificate.",
        });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kubeconfig(cluster: Value, user: Value) -> String {
        let mut cluster = cluster;
        json::merge(&mut cluster, &json!({"server": "https://localhost:1/k8s/clusters/c-1"}));
        json!({
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": user}, {"name": "unused", "user": {"tokenFile": "/x"}}],
        })
        .to_string()
    }

    fn fault(text: &str) -> String {
        Kubeconfig::parse(text, &[]).err().unwrap().fault
    }

    #[test]
    fn commands_and_files_are_refused_by_field() {
        assert!(
            fault(&kubeconfig(json!({"certificate-authority": "/ca"}), json!({})))
                .contains("certificate-authority names a file")
        );
        for (field, value) in [
            ("tokenFile", json!("/token")),
            ("client-key", json!("/key")),
            ("client-certificate", json!("/cert")),
            ("auth-provider", json!({"name": "gcp"})),
            ("exec", json!({"command": "sh"})),
        ] {
            assert!(fault(&kubeconfig(json!({}), json!({field: value}))).contains(field), "{field}");
        }
    }

    #[tokio::test]
    async fn a_token_that_fits_no_header_is_refused() {
        let parsed = Kubeconfig::parse(&kubeconfig(json!({}), json!({"token": "t\n"})), &[]).unwrap();
        assert!(parsed.client().await.err().unwrap().fault.contains("line break"));
    }

    #[test]
    fn only_known_inline_fields_are_kept() {
        let text =
            kubeconfig(json!({"tls-server-name": "api", "surprise": 1}), json!({"token": "t", "token-file": "/x"}));
        let parsed = Kubeconfig::parse(&text, &[]).unwrap();
        assert_eq!(parsed.cluster, json!({"server": "https://localhost:1/k8s/clusters/c-1", "tls-server-name": "api"}));
        assert_eq!(parsed.user, json!({"token": "t"}));
    }

    #[test]
    fn a_broken_kubeconfig_says_what_is_missing() {
        assert!(fault("just words").contains("no current-context"));
        assert!(fault("current-context: gone").contains("no context \"gone\""));
        assert!(fault("a: [").contains("not YAML"));
        assert!(fault(&" ".repeat(KUBECONFIG_BYTES + 1)).contains("larger than"));
    }
}
