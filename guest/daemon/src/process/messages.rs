//! The Process service's requests, in proto3's JSON: any field may be absent, and bytes are base64.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::alphabet::{STANDARD, URL_SAFE};
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Code, Error, Result};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Start {
    pub process: Config,
    pub pty: Option<Pty>,
    pub tag: Option<String>,
    /// Absent means true: older SDKs do not know the field.
    pub stdin: Option<bool>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pty {
    pub size: Size,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pid(pid) => write!(out, "pid {pid}"),
            Self::Tag(tag) => write!(out, "tag {tag}"),
        }
    }
}

#[derive(Deserialize)]
pub struct Selected {
    pub process: Selector,
}

#[derive(Deserialize)]
pub struct Update {
    pub process: Selector,
    pub pty: Option<Pty>,
}

#[derive(Deserialize)]
pub struct SendInput {
    pub process: Selector,
    pub input: Input,
}

/// One with neither field is a keepalive.
#[derive(Deserialize)]
pub struct InputMessage {
    pub start: Option<Selected>,
    pub data: Option<InputData>,
}

#[derive(Deserialize)]
pub struct InputData {
    pub input: Input,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Input {
    Stdin(String),
    Pty(String),
}

impl Input {
    pub fn bytes(&self) -> Result<Vec<u8>> {
        const ANY_PADDING: GeneralPurposeConfig =
            GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
        const DECODERS: [GeneralPurpose; 2] =
            [GeneralPurpose::new(&STANDARD, ANY_PADDING), GeneralPurpose::new(&URL_SAFE, ANY_PADDING)];
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        let decoded = DECODERS.iter().find_map(|decoder| decoder.decode(text).ok());
        decoded.ok_or_else(|| Code::InvalidArgument.because("the input is not base64"))
    }
}

#[derive(Deserialize)]
pub struct SendSignal {
    pub process: Selector,
    pub signal: SignalName,
    /// Not in envd: signals the whole process group, as Ctrl-C does.
    #[serde(default)]
    pub group: bool,
}

/// A name or a number. envd has only SIGKILL and SIGTERM; any other is reached by its number.
#[derive(Deserialize)]
pub struct SignalName(Value);

impl TryFrom<SignalName> for Signal {
    type Error = Error;

    fn try_from(SignalName(name): SignalName) -> Result<Self> {
        let signal = match name.as_str() {
            Some("SIGNAL_SIGKILL") => Some(Self::KILL),
            Some("SIGNAL_SIGTERM") => Some(Self::TERM),
            _ => name.as_i64().and_then(|number| Self::from_named_raw(number.try_into().ok()?)),
        };
        signal.ok_or_else(|| Code::InvalidArgument.because(format_args!("invalid signal: {name}")))
    }
}
