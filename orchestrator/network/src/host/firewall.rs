//! The node's rules on the host, kept in place while it runs and removed when it stops.
//!
//! Reloading a host's firewall often flushes every table, and Docker may start after us. So a thread
//! listens for changes, and puts back what is missing.

use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io};

use aenv_common::lock;
use ipnet::Ipv4Net;
use serde_json::Value;

use super::{nft, openings};
use crate::netlink::nftables::Changes;

const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";
/// Bounds the work on a host whose rules change all the time.
const REST: Duration = Duration::from_millis(250);

pub struct Firewall(Arc<Mutex<Option<Installed>>>);

struct Installed {
    /// Of our table, and the comment on our rules in others.
    name: String,
    script: String,
    /// How many rules the table has when it is whole.
    rules: Option<usize>,
}

impl Firewall {
    pub fn install(node: &str, group: u32, links: Ipv4Net, opened: &[Ipv4Net]) -> io::Result<Self> {
        let name = format!("aenv-{node}");
        let elements: String =
            opened.iter().map(|range| format!("add element inet {name} opened {{ {range} }}\n")).collect();
        let script = format!(
            "define group = {group}\ndefine links = {links}\nadd table inet {name}\ndelete table inet {name}\n\
             table inet {name} {{\nset opened {{ type ipv4_addr; flags interval; auto-merge; }}\n{}}}\n{elements}",
            include_str!("host.nft")
        );
        let changes = Changes::subscribe()?;
        let mut installed = Installed { name, script, rules: None };
        installed.repair()?;
        let firewall = Self(Arc::new(Mutex::new(Some(installed))));
        if fs::read_to_string(FORWARDING)?.trim() == "0" {
            tracing::info!("turning on net.ipv4.ip_forward");
            fs::write(FORWARDING, "1")?;
        }
        let shared = firewall.0.clone();
        std::thread::Builder::new().name("firewall".into()).spawn(move || {
            loop {
                // The removal of our table is a change too, and ends the thread.
                changes.wait();
                match lock(&shared).as_mut().map(Installed::repair) {
                    None => return,
                    Some(Err(error)) => tracing::error!("cannot restore the node's firewall rules: {error}"),
                    Some(Ok(())) => {}
                }
                std::thread::sleep(REST);
            }
        })?;
        Ok(firewall)
    }

    /// Takes our rules away. No sandbox may be running.
    pub fn remove(&self) {
        let Some(Installed { name, .. }) = lock(&self.0).take() else { return };
        let removed = list_ruleset()
            .and_then(|ruleset| openings::remove(&name, &ruleset))
            .and(nft(&["delete", "table", "inet", &name], ""));
        if let Err(error) = removed {
            tracing::warn!("cannot remove the node's firewall rules: {error}");
        }
    }
}

impl Drop for Firewall {
    fn drop(&mut self) {
        self.remove();
    }
}

impl Installed {
    fn repair(&mut self) -> io::Result<()> {
        let count = |ruleset: &[Value]| {
            Some(ruleset.iter().filter(|item| item["rule"]["table"] == *self.name).count())
        };
        let mut ruleset = if self.rules.is_some() { list_ruleset()? } else { Vec::new() };
        if count(&ruleset) != self.rules {
            nft(&["-f", "-"], &self.script)?;
            ruleset = list_ruleset()?;
            // Counted once: a later listing could catch the table flushed again, and take that for whole.
            self.rules = self.rules.or(count(&ruleset).filter(|&rules| rules > 0));
        }
        openings::add(&self.name, &ruleset)
    }
}

fn list_ruleset() -> io::Result<Vec<Value>> {
    let mut listing: Value = serde_json::from_str(&nft(&["--json", "--terse", "list", "ruleset"], "")?)?;
    Ok(serde_json::from_value(listing["nftables"].take())?)
}
