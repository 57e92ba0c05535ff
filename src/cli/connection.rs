//! Finds the management cluster the way kubectl does, and then the way a pod does.

use std::path::PathBuf;

use kube::config::{KubeConfigOptions, Kubeconfig};
use pem::{EncodeConfig, LineEnding, Pem};
use serde_json::json;

use super::output::Error;
use crate::{
    agent::endpoint::Endpoint,
    kubernetes::{self, root_cause},
};

#[derive(clap::Args, Clone, Default)]
#[group(skip)]
pub struct Arguments {
    /// The management cluster's kubeconfig [default: $KUBECONFIG, ~/.kube/config, then the pod's own account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

pub struct Connection {
    pub client: kube::Client,
    pub config: kube::Config,
}

impl Arguments {
    pub async fn connect(&self) -> Result<Connection, Error> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let is_in_a_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        let is_named = self.context.is_some() || std::env::var_os("KUBECONFIG").is_some_and(|path| !path.is_empty());
        let config = match self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from) {
            Ok(file) => kube::Config::from_custom_kubeconfig(file, &options).await.map_err(|error| error.to_string()),
            Err(_) if is_in_a_pod && !is_named && self.kubeconfig.is_none() => {
                kube::Config::incluster().map_err(|error| error.to_string())
            }
            Err(error @ kube::config::KubeconfigError::ReadConfig(..)) => Err(error.to_string()),
            // The parser's own message would quote the file, secrets included.
            Err(_) => Err("the kubeconfig is missing or does not parse".to_owned()),
        };
        let unusable =
            |cause| format!("cannot reach the management cluster: {cause}. Check --kubeconfig and --context.");
        let config = config.map_err(unusable)?;
        let client = kubernetes::connect(config.clone()).map_err(|error| unusable(root_cause(&error)))?;
        Ok(Connection { client, config })
    }
}

impl Connection {
    pub fn endpoint(&self) -> Endpoint {
        let mut url = self.config.cluster_url.to_string().trim_end_matches('/').to_owned();
        let mut ca = self.config.root_cert.iter().flatten().map(|der| pem(der)).collect();
        // In a pod, these are spelt as Fleet spells them, so that its local agent is adopted as it is.
        if let Some(token_file) = &self.config.auth_info.token_file
            && let Ok(text) = std::fs::read_to_string(PathBuf::from(token_file).with_file_name("ca.crt"))
        {
            ca = text;
            url += if self.config.cluster_url.port().is_none() { ":443" } else { "" };
        }
        Endpoint { url, ca }
    }

    pub fn user(&self) -> serde_json::Value {
        json!(self.config.auth_info)
    }
}

fn pem(der: &[u8]) -> String {
    pem::encode_config(&Pem::new("CERTIFICATE", der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}
