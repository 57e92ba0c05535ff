//! Real kubeconfigs, bad networks, and servers that answer in Kubernetes's place.

mod cases;
mod errors;
mod kubectl;
mod load;
mod pki;
mod plugins;
mod watches;

use crate::support::*;

/// An operator that reaches the management cluster by this way.
fn operator_through(bed: &Bed, api: &Api, arguments: &[&str]) -> Operator {
    let mut command = bed.run_command(arguments);
    command.env("KUBECONFIG", bed.management.kubeconfig_file(api));
    bed.operator_from(command)
}

/// Imports a Cluster through a proxy of its own.
fn import_behind(bed: &Bed, name: &str, rule: impl Fn(&Call) -> Fault + Send + Sync + 'static) -> Proxy {
    let proxy = Proxy::start(&bed.downstream.user("operator"), "");
    proxy.rule(rule);
    bed.kubeconfig_secret(name, json!({"value": proxy.kubeconfig()}));
    bed.add_cluster(name, json!({}));
    proxy
}
