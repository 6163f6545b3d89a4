//! What is too much for one sandbox is refused by its limit, and leaves the node as it was.

use std::collections::BTreeMap;

use serde_json::json;

use super::*;

fn pairs(prefix: &str, count: usize, bytes: usize) -> BTreeMap<String, String> {
    (0..count).map(|number| (format!("{prefix}{number}"), "x".repeat(bytes))).collect()
}

#[tokio::test]
async fn too_much_in_a_create_is_refused_before_a_guest_starts() {
    let rig = Rig::new().await;
    let full = NewSandbox { metadata: pairs("a", 60, 1000), env: pairs("a", 8, 120_000), ..new_sandbox() };
    let parent = rig.create(full).await.unwrap();
    let (entry, _) = rig.node.snapshot(&parent, None, Scope::Full).await.unwrap();
    let deep = json!({ "a": (0..32).fold(json!(1), |inner, _| json!([inner])) }).as_object().cloned();
    for (new, expected) in [
        (NewSandbox { metadata: pairs("a", 70, 1000), ..new_sandbox() }, "of at most 65536"),
        (NewSandbox { env: pairs("a", 1, 128 << 10), ..new_sandbox() }, "a0 takes more than 131072 bytes"),
        // The snapshot's own count too.
        (
            NewSandbox { env: pairs("b", 1, 120_000), template: entry.record.id.clone(), ..new_sandbox() },
            "of at most 1048576",
        ),
        (NewSandbox { extension_params: deep, ..new_sandbox() }, "at most 32 levels"),
        (NewSandbox { volumes: vec![Default::default(); 14], ..new_sandbox() }, "at most 13 volumes"),
    ] {
        let refusal = rig.create(new).await.err().unwrap();
        assert!(matches!(&refusal, Error::Invalid(why) if why.contains(expected)), "{refusal}");
    }
    assert_eq!(rig.host.guests().len(), 1);
}

#[tokio::test]
async fn a_sandbox_with_too_many_open_requests_refuses_more_and_can_still_be_paused() {
    let rig = Rig::new().await;
    let (sandbox, mut links) = (rig.holding(1).await, Vec::new());
    for _ in 0..4000 {
        links.push(sandbox.client(true).await.unwrap());
    }
    assert!(
        matches!(sandbox.client(true).await, Err(Error::Busy(why)) if why.contains("4000 open requests"))
    );
    links.pop();
    links.push(sandbox.client(true).await.unwrap());
    sandbox.pause(Scope::DiskOnly, false).await.unwrap();
}

#[tokio::test]
async fn a_node_that_stops_pauses_every_sandbox_and_only_as_many_at_once_as_it_has_files_for() {
    let mut rig = Rig::new().await;
    rig.config.open_files = Some(512);
    rig.restart().await;
    let mut sandboxes = Vec::new();
    for value in 0..8 {
        sandboxes.push(rig.holding(value).await);
    }
    assert!(rig.node.shut_down().await.is_empty() && sandboxes.iter().all(is_paused));
    assert_eq!(lock(&rig.host.0).most_frozen, 2);
}
