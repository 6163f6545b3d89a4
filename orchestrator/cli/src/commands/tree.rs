//! `aenv tree`.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use clap::Args;
use serde::Deserialize;
use serde_json::Value;

use crate::client::Api;
use crate::output::{self, Format};

#[derive(Args)]
pub struct Tree {
    #[command(flatten)]
    format: Format,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Member {
    id: String,
    #[serde(rename = "parentID")]
    parent_id: Option<String>,
    kind: String,
    name: Option<String>,
    state: Option<String>,
    own_bytes: u64,
    shared_bytes: u64,
    created_at: String,
}

impl Tree {
    pub async fn run(self, api: &Api) -> Result<()> {
        if self.format.is_json() {
            return Ok(output::json(&api.get::<Value>("/lineage", &[]).await?)?);
        }
        let members: Vec<Member> = api.get("/lineage", &[]).await?;
        let rows = draw(&members).into_iter().map(|(branch, member)| {
            [
                branch + &member.id,
                member.state.as_ref().map_or(member.kind.clone(), |state| format!("{state} {}", member.kind)),
                member.name.clone().unwrap_or_default(),
                output::bytes(member.own_bytes),
                output::bytes(member.shared_bytes),
                output::relative_time(&member.created_at),
            ]
        });
        Ok(output::table(["ID", "KIND", "NAME", "OWN", "SHARED", "CREATED"], rows)?)
    }
}

/// Each member, after its parent, with the lines that lead to it. A chain can be thousands deep.
fn draw(members: &[Member]) -> Vec<(String, &Member)> {
    let ids: HashSet<_> = members.iter().map(|member| &member.id).collect();
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    for member in members {
        children
            .entry(member.parent_id.as_ref().filter(|parent| ids.contains(parent)))
            .or_default()
            .push(member);
    }
    let roots = children.remove(&None).unwrap_or_default();
    let mut pending: Vec<_> =
        roots.into_iter().rev().map(|root| (String::new(), String::new(), root)).collect();
    let mut drawn = Vec::new();
    while let Some((branch, trunk, member)) = pending.pop() {
        drawn.push((branch, member));
        let below = children.remove(&Some(&member.id)).unwrap_or_default();
        pending.extend(below.into_iter().rev().enumerate().map(|(from_last, child)| {
            let (fork, onward) = if from_last == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            (trunk.clone() + fork, trunk.clone() + onward, child)
        }));
    }
    drawn
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn children_hang_under_their_parents_in_order() {
        let members = [
            ("base", None),
            ("a", Some("base")),
            ("b", Some("base")),
            ("a1", Some("a")),
            ("orphan", Some("gone")),
        ]
        .map(|(id, parent)| Member {
            id: id.into(),
            parent_id: parent.map(String::from),
            ..Member::default()
        });
        let lines: Vec<_> = draw(&members).into_iter().map(|(branch, member)| branch + &member.id).collect();
        assert_eq!(lines, ["base", "├─ a", "│  └─ a1", "└─ b", "orphan"]);
    }
}
