//! Credential plugins that the administrator has allowed, as EKS, GKE and AKS need.
//!
//! We run them ourselves because kube would block a thread on one, with no deadline.

use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use kube::config::{AuthInfo, ExecConfig};
use serde::Deserialize;
use serde_json::json;
use tokio::{io::AsyncReadExt as _, process::Command};

use super::{
    error::{REQUEST_TIMEOUT, Refusal},
    slots,
};
use crate::problem::printable;

const MAX_OUTPUT_BYTES: u64 = 256 << 10;
/// These only say who to be. Others, such as `LD_PRELOAD` or `AWS_CONFIG_FILE`, could say what to run.
const ALLOWED_VARIABLES: [&str; 12] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_DEFAULT_REGION",
    "AWS_PROFILE",
    "AWS_REGION",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_STS_REGIONAL_ENDPOINTS",
    "AAD_SERVICE_PRINCIPAL_CLIENT_ID",
    "AAD_SERVICE_PRINCIPAL_CLIENT_SECRET",
    "AZURE_CLIENT_ID",
    "AZURE_CLIENT_SECRET",
    "AZURE_TENANT_ID",
];

#[derive(Default, Deserialize)]
struct ExecCredential {
    status: Credentials,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Credentials {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
}

pub struct Plugin(ExecConfig);

impl Plugin {
    pub fn new(exec: ExecConfig, allowed_commands: &[String]) -> Result<Self, Refusal> {
        let plugin = Self(exec);
        let command = plugin.command();
        if !allowed_commands.iter().any(|allowed| allowed == command) {
            return Err(Refusal {
                fault: format!("the kubeconfig's exec command {:?} is not allowed", printable(command, 100)),
                remedy: "Use a token or a client certificate, or start the operator with --allow-exec for that command.",
            });
        }
        if let Some((name, _)) = plugin.variables().find(|(name, _)| !ALLOWED_VARIABLES.contains(name)) {
            return Err(Refusal {
                fault: format!("the kubeconfig's exec.env sets {:?}, which is not allowed", printable(name, 100)),
                remedy: "Remove it, or set it on the operator's own container.",
            });
        }
        Ok(plugin)
    }

    fn command(&self) -> &str {
        self.0.command.as_deref().unwrap_or_default()
    }

    fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let variables = self.0.env.iter().flatten();
        variables.map(|variable| ["name", "value"].map(|field| variable.get(field).map_or("", String::as_str)).into())
    }

    /// Runs the plugin, and puts its credentials into the user.
    pub async fn sign_in(&self, user: &mut AuthInfo) -> Result<(), Refusal> {
        let failed = |how: String| Refusal {
            fault: format!("the kubeconfig's exec command {:?} {how}", self.command()),
            remedy: "Run it in the operator's container to see why.",
        };
        let output = slots::lend(slots::FIRST_REPLY, tokio::time::timeout(REQUEST_TIMEOUT, self.run())).await;
        let output = output.map_err(|_| failed(format!("did not end within {REQUEST_TIMEOUT:?}")))?;
        let output = output.map_err(|error| failed(format!("failed: {error}")))?;
        let ExecCredential { status } = serde_json::from_slice(&output).unwrap_or_default();
        let [token, certificate, key] = [status.token, status.client_certificate_data, status.client_key_data]
            .map(|field| field.filter(|text| !text.is_empty()));
        if token.is_none() && key.is_none() {
            return Err(failed("printed no ExecCredential".to_owned()));
        }
        user.token = token.map(Into::into);
        user.client_certificate_data = certificate.map(|pem| BASE64_STANDARD.encode(pem));
        user.client_key_data = key.map(|pem| BASE64_STANDARD.encode(pem).into());
        Ok(())
    }

    async fn run(&self) -> std::io::Result<Vec<u8>> {
        let request =
            json!({"apiVersion": self.0.api_version, "kind": "ExecCredential", "spec": {"interactive": false}});
        let mut child = Command::new(self.command())
            .args(self.0.args.iter().flatten())
            .envs(self.variables())
            .env("KUBERNETES_EXEC_INFO", request.to_string())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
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

#[cfg(test)]
mod tests {
    use super::*;

    fn plugin(exec: serde_json::Value, allowed: &str) -> Result<Plugin, Refusal> {
        Plugin::new(serde_json::from_value(exec).unwrap(), &[allowed.to_owned()])
    }

    #[tokio::test]
    async fn an_allowed_plugin_gives_inline_credentials() {
        let (exec, mut user) =
            (json!({"command": "echo", "args": [r#"{"status": {"token": "t"}}"#]}), AuthInfo::default());
        plugin(exec, "echo").unwrap().sign_in(&mut user).await.unwrap();
        assert_eq!(json!(user)["token"], "t");
    }

    #[test]
    fn an_allowed_plugin_cannot_be_redirected() {
        assert!(plugin(json!({"command": "./aws"}), "aws").is_err());
        let exec = json!({"command": "aws", "env": [{"name": "LD_PRELOAD", "value": "x"}]});
        assert!(plugin(exec, "aws").err().unwrap().fault.contains("LD_PRELOAD"));
    }
}
