//! Marks the FleetAgents and AgentPolicies once the agents are Fleet's again, so that no last report passes for current.

use futures::{StreamExt as _, TryStreamExt as _, stream};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde_json::json;

use crate::{
    api::{
        ObjectExt, ObjectId, Write,
        agent_policy::StoredPolicy,
        fleet_agent::{StoredFleetAgent, not_managed},
    },
    kubernetes::{Client, RequestError, Selector},
};

const AT_ONCE: usize = 16;

pub async fn mark_all(client: Client) -> Result<(), RequestError> {
    let of_report = |it: StoredFleetAgent| mark(it.id(), &it.status.conditions);
    send_all(&client, client.list_all(Selector::default(), of_report).await).await?;
    let of_policy = |it: StoredPolicy| mark(it.id(), &it.status.conditions);
    send_all(&client, client.list_all(Selector::default(), of_policy).await).await
}

/// It holds for a newer object of the same name too.
fn mark(object: ObjectId, conditions: &[Condition]) -> Option<Write> {
    Some(Write::patch_status(object, json!({"conditions": not_managed(conditions, Timestamp::now())?})))
}

async fn send_all(client: &Client, listed: Result<Vec<Write>, RequestError>) -> Result<(), RequestError> {
    let writes = match listed {
        Err(error) if error.is_unknown_kind() => return Ok(()),
        writes => writes?,
    };
    let send = move |write: Write| async move {
        client.send(&write).await.map(drop).or_else(|error| if error.is_stale_view() { Ok(()) } else { Err(error) })
    };
    stream::iter(writes).map(Ok).try_for_each_concurrent(AT_ONCE, send).await
}
