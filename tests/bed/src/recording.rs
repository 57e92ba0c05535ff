//! Both clusters' objects as one release has left them, for a later release to open.
//!
//! The operator stores digests of URLs and CAs, which differ from one test bed to the next. So a recorded
//! bed goes by addresses that stay the same and are never dialled: the agents know them as aliases, and
//! the operator reaches the downstream cluster through a tunnel.

use std::{
    io::{self, BufRead as _, BufReader, Write as _},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{Api, Bed, Json, Plane, WORKSPACE, base64, merge, resource_of};

/// The management cluster's address in a recording, and another of it.
pub const RECORDED_URLS: [&str; 2] = ["https://127.0.0.1:1", "https://localhost:1"];
const DOWNSTREAM_URL: &str = "https://localhost:2";
const KINDS: &str = "Namespace ServiceAccount Secret ConfigMap Role RoleBinding ClusterRole ClusterRoleBinding Deployment \
    ReplicaSet Pod NetworkPolicy Cluster ClusterRegistration ClusterRegistrationToken Bundle FleetAgent AgentPolicy";
/// The length of `2000-01-01T00:00:00Z`.
const TIME_BYTES: usize = 20;

/// An HTTP proxy that leads every CONNECT to the downstream cluster. It lasts as long as the process.
fn tunnel(downstream: &Api) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, target) =
        (format!("http://{}", listener.local_addr().unwrap()), downstream.server.replace("https://", ""));
    let pipe = |mut from: TcpStream, mut to: TcpStream| {
        thread::spawn(move || drop((io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both))))
    };
    let connect = move |mut client: TcpStream| -> io::Result<()> {
        BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
        let server = TcpStream::connect(&target)?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        pipe(client.try_clone()?, server.try_clone()?);
        pipe(server, client);
        Ok(())
    };
    thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(connect(client))));
    url
}

/// Gives the bed the addresses of a recording. Returns the kubeconfig for its Clusters.
pub fn use_recorded_addresses(bed: &Bed) -> String {
    RECORDED_URLS.iter().for_each(|url| bed.management.answer_to(url));
    let mut kubeconfig = bed.downstream.user("operator").kubeconfig();
    merge(
        &mut kubeconfig["clusters"][0]["cluster"],
        json!({"server": DOWNSTREAM_URL, "proxy-url": tunnel(&bed.downstream)}),
    );
    kubeconfig.to_string()
}

fn is_kubeconfig(object: &Value) -> bool {
    object["kind"] == "Secret" && object.name().ends_with("-kubeconfig")
}

fn objects_of(plane: &Plane) -> Vec<Value> {
    let mut objects = Vec::new();
    for kind in KINDS.split_whitespace() {
        for mut object in plane.try_list(&resource_of(kind), "").unwrap_or_default() {
            let identity = json!({"kind": kind, "apiVersion": crate::api::api_version(&resource_of(kind))});
            merge(&mut object, identity);
            merge(&mut object, json!({"metadata": {"resourceVersion": null, "managedFields": null}}));
            if is_kubeconfig(&object) {
                object["data"]["value"] = "".into();
            }
            objects.extend((!plane.had_from_the_start(&object)).then_some(object));
        }
    }
    objects
}

/// One JSON value on each line: when it was made, the key that verifies its tokens, and then the objects.
pub fn record(bed: &Bed) -> String {
    let header = json!({"time": Timestamp::now().to_string(), "verifyingKey": bed.management.verifying_key()});
    let planes = [("management", &bed.management), ("downstream", &bed.downstream)];
    let objects =
        planes.iter().flat_map(|(side, plane)| objects_of(plane).into_iter().map(|object| json!({*side: object})));
    std::iter::once(header).chain(objects).map(|line| format!("{line}\n")).collect()
}

/// The text with every time in it moved on, as if it had been recorded just now.
fn made_recent(recording: &str, recorded: Timestamp) -> String {
    let (age, mut text) = (Timestamp::now().as_second() - recorded.as_second(), recording.to_owned());
    for (at, _) in recording.match_indices(&recorded.to_string()[..5]) {
        if let Some(time) = recording.get(at..at + TIME_BYTES).and_then(|time| time.parse::<Timestamp>().ok()) {
            text.replace_range(
                at..at + TIME_BYTES,
                &Timestamp::from_second(time.as_second() + age).unwrap().to_string(),
            );
        }
    }
    text
}

/// Puts a recording's objects into a dedicated bed, with their UIDs and their status.
pub fn replay(bed: &Bed, recording: &str) {
    let header: Value = serde_json::from_str(recording.lines().next().unwrap()).unwrap();
    let text = made_recent(recording, header.text("/time").parse().unwrap());
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let of = |side: &str| lines.iter().filter_map(|line| line.get(side).cloned()).collect::<Vec<_>>();
    bed.management.also_trust(header.text("/verifyingKey"));
    thread::scope(|scope| {
        scope.spawn(|| bed.downstream.restore(&of("downstream")));
        bed.management.restore(&of("management"));
    });
    let kubeconfig = base64(use_recorded_addresses(bed));
    for secret in of("management").iter().filter(|object| is_kubeconfig(object)) {
        bed.management.patch(
            "secrets",
            &format!("{WORKSPACE}/{}", secret.name()),
            json!({"data": {"value": kubeconfig}}),
        );
    }
}
