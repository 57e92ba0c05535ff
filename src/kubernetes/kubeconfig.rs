//! Kubeconfigs are untrusted: whoever can create a Cluster writes one.
//!
//! Given to kube as it is, one could run a command in our pod, or send our own token file to its
//! server. So a fresh one is built from inline fields only.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use kube::config::{self, AuthInfo, KubeConfigOptions};
use secrecy::ExposeSecret as _;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    client::connect,
    error::{Refusal, root_cause},
    exec::Plugin,
};
use crate::{
    json::{self, JsonExt},
    limits::KUBECONFIG_BYTES,
    problem::printable,
    yaml,
};

const CLUSTER_FIELDS: [&str; 5] =
    ["server", "certificate-authority-data", "insecure-skip-tls-verify", "proxy-url", "tls-server-name"];
const USER_FIELDS: [&str; 8] =
    ["token", "client-certificate-data", "client-key-data", "username", "password", "as", "as-groups", "as-uid"];
const EXEC_FIELDS: [&str; 4] = ["apiVersion", "command", "args", "env"];

fn malformed(fault: impl Into<String>) -> Refusal {
    Refusal { fault: fault.into(), remedy: "Store the output of `kubectl config view --minify --flatten` there." }
}

pub struct Kubeconfig {
    pub cluster: config::Cluster,
    user: AuthInfo,
    plugin: Option<Plugin>,
}

impl Kubeconfig {
    pub fn parse(text: &str, allowed_commands: &[String]) -> Result<Self, Refusal> {
        if text.len() > KUBECONFIG_BYTES {
            return Err(malformed(format!("the kubeconfig is larger than {} KiB", KUBECONFIG_BYTES >> 10)));
        }
        let document = yaml::parse(text).map_err(|error| malformed(format!("the kubeconfig is not YAML: {error}")))?;
        // Only the entries in use are decoded, so that a flaw in any other does not matter.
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
        let exec = Some(&user["exec"]).filter(|exec| !exec.is_null());
        let plugin = exec.map(|exec| Plugin::new(decode(exec, "user.exec", &EXEC_FIELDS)?, allowed_commands));
        let parsed = Self {
            cluster: decode(cluster, "cluster", &CLUSTER_FIELDS)?,
            user: decode(user, "user", &USER_FIELDS)?,
            plugin: plugin.transpose()?,
        };
        match parsed.server().parse::<http::Uri>().ok().as_ref().and_then(http::Uri::scheme_str) {
            Some("http" | "https") => Ok(parsed),
            _ => Err(malformed("the kubeconfig's cluster.server is not an https:// URL")),
        }
    }

    /// `ca` is PEM, or empty.
    pub fn for_token(server: &str, ca: &str, token: &str) -> Self {
        let certificate_authority_data = (!ca.is_empty()).then(|| BASE64_STANDARD.encode(ca));
        let cluster =
            config::Cluster { server: Some(server.to_owned()), certificate_authority_data, ..Default::default() };
        Self { cluster, user: AuthInfo { token: Some(token.into()), ..AuthInfo::default() }, plugin: None }
    }

    pub fn server(&self) -> &str {
        self.cluster.server.as_deref().unwrap_or_default()
    }

    #[cfg(any(test, fuzzing))]
    pub fn fields(&self) -> Vec<String> {
        let names = |section: Value| section.as_object().into_iter().flat_map(|it| it.keys().cloned()).collect();
        let exec = self.plugin.iter().map(|_| "exec".to_owned()).collect();
        [names(json!(self.cluster)), names(json!(self.user)), exec]
            .into_iter()
            .flat_map(|names: Vec<_>| names)
            .collect()
    }

    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        [&self.user.token, &self.user.client_key_data, &self.user.password]
            .into_iter()
            .flatten()
            .map(|it| it.expose_secret())
    }

    /// Builds a client. Nothing is sent yet.
    pub async fn client(&self) -> Result<kube::Client, Refusal> {
        let mut user = self.user.clone();
        if let Some(plugin) = &self.plugin {
            plugin.sign_in(&mut user).await?;
        }
        // kube would panic on it.
        if user.token.as_ref().is_some_and(|token| http::HeaderValue::try_from(token.expose_secret()).is_err()) {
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
        let typed = decode(&rebuilt, "content", &["current-context", "contexts", "clusters", "users"])?;
        let unusable =
            |cause: String| malformed(format!("the kubeconfig's certificates, key or proxy are unusable: {cause}"));
        let config = kube::Config::from_custom_kubeconfig(typed, &KubeConfigOptions::default()).await;
        let config = config.map_err(|error| unusable(root_cause(&error)))?;
        // kube's message for an unsupported proxy repeats the URL, with its password.
        if config.proxy_url.as_ref().is_some_and(|url| !matches!(url.scheme_str(), Some("http" | "https" | "socks5"))) {
            return Err(malformed("the kubeconfig's proxy-url must start with http://, https:// or socks5://"));
        }
        connect(config).map_err(|error| unusable(root_cause(&error)))
    }
}

fn entry<'a>(document: &'a Value, kind: &str, name: &str) -> Result<&'a Value, Refusal> {
    let found = document[format!("{kind}s")].items("").iter().find(|entry| entry["name"] == name);
    found
        .map(|entry| &entry[kind])
        .ok_or_else(|| malformed(format!("the kubeconfig has no {kind} {:?}", printable(name, 100))))
}

/// Only these fields of a section. serde's own message would quote a value, which may be a secret.
fn decode<T: DeserializeOwned>(section: &Value, name: &str, fields: &[&str]) -> Result<T, Refusal> {
    let given =
        fields.iter().map(|field| (*field, section[*field].clone())).filter(|(_, value)| !json::is_empty(value));
    serde_path_to_error::deserialize(given.collect::<Value>())
        .map_err(|error| malformed(format!("the kubeconfig's {name}.{} has the wrong type", error.path())))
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
        assert_eq!(parsed.fields(), ["server", "tls-server-name", "token"]);
    }

    #[test]
    fn a_broken_kubeconfig_says_what_is_missing() {
        assert!(fault("just words").contains("no current-context"));
        assert!(fault("current-context: gone").contains("no context \"gone\""));
        assert!(fault("a: [").contains("not YAML"));
        assert!(fault(&" ".repeat(KUBECONFIG_BYTES + 1)).contains("larger than"));
    }
}
