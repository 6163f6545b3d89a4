//! What a create asks for, checked and laid over its image's configuration.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::Result;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::wire::{invalid, is_unset, unsupported};
use crate::client::{Invocation, TerminalSize};

/// The fields of `HostConfig` that are honoured, or that ask for no more than every sandbox has.
const HOST_FIELDS: [&str; 14] = [
    "AutoRemove",
    "CapAdd",
    "ConsoleSize",
    "ContainerIDFile",
    "Init",
    "Memory",
    "MemorySwap",
    "NanoCpus",
    "NetworkMode",
    "PortBindings",
    "Privileged",
    "PublishAllPorts",
    "RestartPolicy",
    "SecurityOpt",
];
/// Docker's own size for `/dev/shm`. A sandbox gives it half of its memory.
const SHM_BYTES: u64 = 64 << 20;
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP \
    TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

/// Linux's number for a signal.
pub fn signal(name: &str) -> Result<u8> {
    let upper = name.trim().to_ascii_uppercase();
    let named = (1..).zip(SIGNALS.split(' ')).find(|(_, known)| *known == upper.trim_start_matches("SIG"));
    let number =
        named.map(|(number, _)| number).or(upper.parse().ok().filter(|number| (1..32).contains(number)));
    number.ok_or_else(|| unsupported(format!("the signal {name}")))
}

fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(field: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(field)?.unwrap_or_default())
}

/// A command may come as a single word.
fn words<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Vec<String>>, D::Error> {
    match Value::deserialize(field)? {
        Value::String(word) => Ok(Some(vec![word])),
        list => serde_json::from_value(list).map_err(serde::de::Error::custom),
    }
}

/// The configuration of an image, a container or an exec.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Config {
    #[serde(deserialize_with = "or_default")]
    pub image: String,
    #[serde(deserialize_with = "words")]
    pub entrypoint: Option<Vec<String>>,
    #[serde(deserialize_with = "words")]
    pub cmd: Option<Vec<String>>,
    #[serde(deserialize_with = "or_default")]
    pub env: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub user: String,
    #[serde(deserialize_with = "or_default")]
    pub working_dir: String,
    #[serde(deserialize_with = "or_default")]
    pub labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    pub exposed_ports: Map<String, Value>,
    #[serde(deserialize_with = "or_default")]
    pub stop_signal: String,
    pub stop_timeout: Option<i64>,
    pub tty: Option<bool>,
    pub open_stdin: Option<bool>,
    pub stdin_once: Option<bool>,
    pub attach_stdin: Option<bool>,
    pub attach_stdout: Option<bool>,
    pub attach_stderr: Option<bool>,
    pub network_disabled: Option<bool>,
    #[serde(flatten)]
    pub others: Map<String, Value>,
}

fn refuse_set(prefix: &str, fields: &Map<String, Value>, known: &[&str]) -> Result<()> {
    // A volume's path is a key with an empty value.
    let is_set = |name: &str, value: &Value| {
        !is_unset(value) || name == "Volumes" && value.as_object().is_some_and(|paths| !paths.is_empty())
    };
    let found = fields.iter().find(|(name, value)| is_set(name, value) && !known.contains(&name.as_str()));
    found.map_or(Ok(()), |(name, _)| Err(unsupported(format!("{prefix}{name}"))))
}

impl Config {
    /// Refuses the fields that are set, and are neither its own nor among `known`.
    pub fn refuse_others(&self, known: &[&str]) -> Result<()> {
        refuse_set("", &self.others, known)
    }

    /// What it leaves open is as in `base`.
    pub fn over(mut self, base: &Config) -> Config {
        self.cmd.take_if(|words| words.is_empty());
        if self.entrypoint.as_ref().is_none_or(Vec::is_empty) {
            self.cmd = self.cmd.or(base.cmd.clone());
        }
        // `[""]` is how a client clears it.
        self.entrypoint = self.entrypoint.or(base.entrypoint.clone()).filter(|words| words != &[""]);
        let name = |variable: &str| variable.split('=').next().map(str::to_owned);
        let inherited =
            base.env.iter().filter(|variable| self.env.iter().all(|own| name(own) != name(variable)));
        self.env = inherited.chain(&self.env).cloned().collect();
        let texts = [
            (&mut self.user, &base.user),
            (&mut self.working_dir, &base.working_dir),
            (&mut self.stop_signal, &base.stop_signal),
        ];
        texts
            .into_iter()
            .filter(|(own, _)| own.is_empty())
            .for_each(|(own, inherited)| own.clone_from(inherited));
        self.labels = base.labels.clone().into_iter().chain(self.labels).collect();
        self.exposed_ports.extend(base.exposed_ports.clone());
        self
    }

    pub fn command(&self) -> Vec<String> {
        self.entrypoint.iter().chain(&self.cmd).flatten().cloned().collect()
    }

    pub fn variables(&self) -> BTreeMap<String, String> {
        self.env
            .iter()
            .filter_map(|variable| variable.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    pub fn account(&self) -> String {
        if self.user.is_empty() { "root".into() } else { self.user.clone() }
    }

    pub fn invocation(&self, has_input: bool, console_size: &Value) -> Invocation {
        let length = |at: usize, usual| {
            console_size[at]
                .as_u64()
                .and_then(|length| length.try_into().ok())
                .filter(|length| *length > 0)
                .unwrap_or(usual)
        };
        Invocation {
            command: self.command(),
            variables: self.variables(),
            directory: Some(if self.working_dir.is_empty() { "/".into() } else { self.working_dir.clone() }),
            terminal: (self.tty == Some(true))
                .then(|| TerminalSize { rows: length(0, 24), cols: length(1, 80) }),
            has_input,
        }
    }
}

/// A create's `HostConfig`, once it is checked.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostConfig(pub Value);

impl HostConfig {
    pub fn check(host: Value) -> Result<HostConfig> {
        let mut fields = host.as_object().cloned().unwrap_or_default();
        let half_of_memory = host["Memory"].as_u64().unwrap_or(0) / 2;
        fields.retain(|name, value| match name.as_str() {
            "ShmSize" => value.as_u64().is_none_or(|bytes| bytes > SHM_BYTES.max(half_of_memory)),
            "IpcMode" | "CgroupnsMode" => *value != "private",
            _ => true,
        });
        refuse_set("HostConfig.", &fields, &HOST_FIELDS)?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (network, restart) = (text(&host["NetworkMode"]), text(&host["RestartPolicy"]["Name"]));
        if !["", "default", "bridge", "none"].contains(&&*network) {
            return Err(unsupported(format!("the network {network}")));
        }
        if !["", "no"].contains(&&*restart) {
            return Err(unsupported(format!("the restart policy {restart}")));
        }
        let mut options = host["SecurityOpt"].as_array().into_iter().flatten().map(text);
        if let Some(option) =
            options.find(|option| !option.ends_with("unconfined") && !option.ends_with("disable"))
        {
            return Err(unsupported(format!("the security option {option:.40}")));
        }
        Ok(HostConfig(Value::Object(host.as_object().cloned().unwrap_or_default())))
    }

    pub fn is_removed_at_exit(&self) -> bool {
        self.0["AutoRemove"] == true
    }

    pub fn vcpus(&self) -> Option<u64> {
        self.0["NanoCpus"].as_u64().filter(|nanos| *nanos > 0).map(|nanos| nanos.div_ceil(1_000_000_000))
    }

    pub fn memory_mib(&self) -> Option<u64> {
        self.0["Memory"].as_u64().filter(|bytes| *bytes > 0).map(|bytes| bytes.div_ceil(2 << 20) * 2)
    }

    /// Each port that is published, and where. Unless an address is named, that is this machine's loopback alone.
    pub fn ports(&self, config: &Config) -> Result<Vec<(u16, SocketAddr)>> {
        let mut bindings = self.0["PortBindings"].as_object().cloned().unwrap_or_default();
        for port in config
            .exposed_ports
            .keys()
            .filter(|port| self.0["PublishAllPorts"] == true && !port.ends_with("/udp"))
        {
            bindings.entry(port).or_insert(serde_json::json!([{}]));
        }
        let mut ports = Vec::new();
        for (name, addresses) in &bindings {
            let port =
                name.trim_end_matches("/tcp").parse().map_err(|_| unsupported(format!("the port {name}")))?;
            for address in addresses.as_array().into_iter().flatten() {
                let field = |name: &str| address[name].as_str().filter(|text| !text.is_empty());
                let ip = field("HostIp").map_or(Ok(IpAddr::from(Ipv4Addr::LOCALHOST)), str::parse).ok();
                let address = ip.zip(field("HostPort").map_or(Ok(0), str::parse).ok());
                ports.push((
                    port,
                    address.ok_or_else(|| invalid(format!("{name} needs one address and one port")))?.into(),
                ));
            }
        }
        Ok(ports)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn config(value: Value) -> Config {
        serde_json::from_value(value).unwrap()
    }

    #[test]
    fn an_entrypoint_of_its_own_drops_the_images_command() {
        let image = config(
            json!({ "Entrypoint": ["entry"], "Cmd": ["cmd"], "Env": ["A=image", "B=image"], "User": null }),
        );
        for (own, expected) in [
            (json!({}), "entry cmd"),
            (json!({ "Cmd": "mine", "Entrypoint": null }), "entry mine"),
            (json!({ "Entrypoint": ["other"] }), "other"),
            (json!({ "Entrypoint": [""], "Cmd": ["alone"] }), "alone"),
            (json!({ "Entrypoint": [], "Cmd": [] }), "cmd"),
        ] {
            assert_eq!(config(own).over(&image).command().join(" "), expected);
        }
        assert_eq!(config(json!({ "Env": ["B=a=b"] })).over(&image).env, ["A=image", "B=a=b"]);
    }

    #[test]
    fn only_what_is_set_and_cannot_be_honoured_is_refused() {
        let usual = json!({ "Binds": null, "MemorySwappiness": -1, "LogConfig": { "Type": "", "Config": {} }, "CapAdd": ["SYS_ADMIN"] });
        HostConfig::check(usual).unwrap();
        for (host, named) in [
            (json!({ "Binds": ["/a:/b"] }), "HostConfig.Binds"),
            (json!({ "CapDrop": ["ALL"] }), "HostConfig.CapDrop"),
            (json!({ "ShmSize": 1u64 << 40 }), "HostConfig.ShmSize"),
            (json!({ "NetworkMode": "host" }), "the network host"),
            (json!({ "SecurityOpt": ["no-new-privileges"] }), "no-new-privileges"),
        ] {
            assert!(HostConfig::check(host).unwrap_err().to_string().ends_with(named), "{named}");
        }
        assert!(config(json!({ "Volumes": { "/data": {} } })).refuse_others(&[]).is_err());
        assert_eq!(["SIGKILL", "term", "10"].map(|name| signal(name).unwrap()), [9, 15, 10]);
    }
}
