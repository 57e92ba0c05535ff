//! Credential plugins that the administrator has allowed, as EKS, GKE and AKS need.
//!
//! We run them ourselves because kube would block a thread on one, with no deadline.

use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};
use tokio::{io::AsyncReadExt as _, process::Command};

use super::kubeconfig::Refusal;
use crate::{
    json::{JsonExt, or_null},
    problem::printable,
    runtime::client::REQUEST_TIMEOUT,
};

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

pub struct Plugin(Value);

impl Plugin {
    pub fn new(exec: &Value, allowed_commands: &[String]) -> Result<Self, Refusal> {
        let command = exec.text("/command");
        if !allowed_commands.iter().any(|allowed| allowed == command) {
            return Err(Refusal {
                fault: format!("the kubeconfig's exec command {:?} is not allowed", printable(command, 100)),
                remedy: "Use a token or a client certificate, or start the operator with --allow-exec for that command.",
            });
        }
        let mut names = exec.items("/env").iter().map(|variable| variable.text("/name"));
        if let Some(name) = names.find(|name| !ALLOWED_VARIABLES.contains(name)) {
            return Err(Refusal {
                fault: format!("the kubeconfig's exec.env sets {:?}, which is not allowed", printable(name, 100)),
                remedy: "Remove it, or set it on the operator's own container.",
            });
        }
        Ok(Self(exec.clone()))
    }

    /// Runs the plugin, and returns its result as inline fields of a kubeconfig user.
    pub async fn credentials(&self) -> Result<Value, Refusal> {
        let failed = |how: String| Refusal {
            fault: format!("the kubeconfig's exec command {:?} {how}", self.0.text("/command")),
            remedy: "Run it in the operator's container to see why.",
        };
        let output = tokio::time::timeout(REQUEST_TIMEOUT, self.run()).await;
        let output = output.map_err(|_| failed(format!("did not end within {REQUEST_TIMEOUT:?}")))?;
        let output = output.map_err(|error| failed(format!("failed: {error}")))?;
        let reply = crate::json::parse(output);
        let encoded = |field| or_null(BASE64_STANDARD.encode(reply.text(field)));
        if reply.text("/status/token").is_empty() && reply.text("/status/clientKeyData").is_empty() {
            return Err(failed("printed no ExecCredential".to_owned()));
        }
        Ok(json!({
            "token": or_null(reply.text("/status/token")),
            "client-certificate-data": encoded("/status/clientCertificateData"),
            "client-key-data": encoded("/status/clientKeyData"),
        }))
    }

    async fn run(&self) -> std::io::Result<Vec<u8>> {
        let exec = &self.0;
        let request =
            json!({"apiVersion": exec["apiVersion"], "kind": "ExecCredential", "spec": {"interactive": false}});
        let mut child = Command::new(exec.text("/command"))
            .args(exec.items("/args").iter().map(|argument| argument.text("")))
            .envs(exec.items("/env").iter().map(|variable| (variable.text("/name"), variable.text("/value"))))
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

    #[tokio::test]
    async fn an_allowed_plugin_gives_inline_credentials() {
        let exec = json!({"command": "echo", "args": [r#"{"status": {"token": "t"}}"#]});
        let user = Plugin::new(&exec, &["echo".to_owned()]).unwrap().credentials().await.unwrap();
        assert_eq!(user["token"], "t");
    }

    #[test]
    fn an_allowed_plugin_cannot_be_redirected() {
        let allowed = ["aws".to_owned()];
        assert!(Plugin::new(&json!({"command": "./aws"}), &allowed).is_err());
        let exec = json!({"command": "aws", "env": [{"name": "LD_PRELOAD", "value": "x"}]});
        assert!(Plugin::new(&exec, &allowed).err().unwrap().fault.contains("LD_PRELOAD"));
    }
}
