//! The test bed: a management and a downstream control plane made of real Kubernetes processes, on
//! loopback, with the built operator between them. Writes are counted in the API servers' audit logs.

mod agent;
mod api;
mod audit;
mod bed;
mod certificates;
mod delivery;
mod deployer;
mod etcd;
mod fleet;
mod json;
mod kubelet;
mod node;
mod operator;
mod plane;
mod process;
mod proxy;
mod rancher;
mod recording;
mod relay;
mod simulation;
mod site;
mod snapshot;
mod wait;
mod witness;

pub use agent::{Credential, Enrolment};
pub use api::{Api, Refusal, resource_of};
pub use audit::{Audit, Request};
pub use bed::{Bed, IMAGE, REGISTRATION, SYSTEM, WORKSPACE, chart_rights};
pub use certificates::unrelated_ca;
pub use delivery::{Delivery, deployment_id};
pub use fleet::Fleet;
pub use json::{Json, base64, documents, merge, yaml};
pub use kubelet::{Kubelet, Runtime};
pub use node::Node;
pub use operator::Operator;
pub use plane::Plane;
pub use process::{Process, free_port, project_file, scratch_dir, tool};
pub use proxy::{Call, Fault, Proxy};
pub use rancher::{LOCAL, LOCAL_AGENT, Rancher, schemaless_crd};
pub use recording::{RECORDED_URLS, record, replay, use_recorded_addresses};
pub use relay::Relay;
pub use snapshot::snapshot;
pub use wait::{until, until_equal, within};
pub use witness::Witness;
