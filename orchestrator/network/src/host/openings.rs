//! Getting past a host firewall whose forward policy is drop, as Docker and ufw leave it.
//!
//! A packet must be accepted by every table, so no rule in ours can do that. Each such chain gets two
//! rules of ours, at its end: every rule of the host's own is still met first, and none is changed.
//! They use only what `iptables` can read back; our own table keeps unasked traffic out.

use std::{fs, io};

use serde_json::{Value, json};

use super::{LINK_PREFIX, nft, run};

pub fn add(comment: &str, ruleset: &[Value]) -> io::Result<()> {
    let drops = |chain: &&Value| {
        chain["hook"] == "forward"
            && chain["policy"] == "drop"
            && (chain["family"] == "ip" || chain["family"] == "inet")
    };
    let mut commands = Vec::new();
    for chain in ruleset.iter().map(|item| &item["chain"]).filter(drops) {
        let (family, table, name) = (&chain["family"], &chain["table"], &chain["name"]);
        if ours(comment, ruleset)
            .any(|rule| (&rule["family"], &rule["table"], &rule["chain"]) == (family, table, name))
        {
            continue;
        }
        commands.extend(["iifname", "oifname"].map(|key| {
            let link = json!({"match": {"op": "==", "left": {"meta": {"key": key}}, "right": format!("{LINK_PREFIX}*")}});
            let expr = json!([link, {"accept": null}]);
            json!({"add": {"rule": {"family": family, "table": table, "chain": name, "comment": comment, "expr": expr}}})
        }));
    }
    apply(&commands)?;
    match legacy_forward_chain() {
        Some(rules) if rules.contains("-P FORWARD DROP") && !rules.contains(comment) => {
            change_legacy("-A", comment)
        }
        _ => Ok(()),
    }
}

pub fn remove(comment: &str, ruleset: &[Value]) -> io::Result<()> {
    let delete = |rule: &Value| {
        let (family, table, chain, handle) =
            (&rule["family"], &rule["table"], &rule["chain"], &rule["handle"]);
        json!({"delete": {"rule": {"family": family, "table": table, "chain": chain, "handle": handle}}})
    };
    apply(&ours(comment, ruleset).map(delete).collect::<Vec<_>>())?;
    match legacy_forward_chain() {
        Some(rules) if rules.contains(comment) => change_legacy("-D", comment),
        _ => Ok(()),
    }
}

fn ours<'a>(comment: &'a str, ruleset: &'a [Value]) -> impl Iterator<Item = &'a Value> {
    ruleset.iter().map(|item| &item["rule"]).filter(move |rule| rule["comment"] == comment)
}

fn apply(commands: &[Value]) -> io::Result<()> {
    if commands.is_empty() {
        return Ok(());
    }
    nft(&["--json", "-f", "-"], &json!({ "nftables": commands }).to_string()).map(drop)
}

/// The chain of the older, separate firewall, on a host that uses it.
fn legacy_forward_chain() -> Option<String> {
    fs::read_to_string("/proc/thread-self/net/ip_tables_names")
        .ok()?
        .lines()
        .find(|&table| table == "filter")?;
    run("iptables-legacy", &["-w", "-S", "FORWARD"], "").ok()
}

fn change_legacy(action: &str, comment: &str) -> io::Result<()> {
    let links = format!("{LINK_PREFIX}+");
    ["-i", "-o"].into_iter().try_for_each(|side| {
        let rule =
            ["-w", action, "FORWARD", side, &links, "-m", "comment", "--comment", comment, "-j", "ACCEPT"];
        run("iptables-legacy", &rule, "").map(drop)
    })
}
