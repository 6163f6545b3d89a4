//! Settings from a TOML file, beneath those from variables and flags.
//!
//! A key is a flag's name, and its value passes through the flag's own parser. So the three sources
//! cannot drift apart.

use std::ffi::OsString;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::builder::Resettable;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, Parser};
use toml::de::{DeTable, DeValue};

const CONFIG: &str = "config";

/// The flag that names the file.
pub fn flag(default_file: &str) -> Arg {
    let help =
        format!("A TOML file of settings, whose keys are these flags' names [default: {default_file}]");
    let flag = Arg::new(CONFIG).long(CONFIG).env("AENV_CONFIG").value_name("FILE").global(true);
    flag.value_parser(clap::value_parser!(PathBuf)).help(help)
}

/// The command that prints the settings.
pub fn subcommand() -> Command {
    Command::new(CONFIG).about("Print the settings in effect, and where each comes from")
}

/// The settings that `arguments` and all other sources give; `None` if they were only to be printed.
pub fn read<T: Parser>(default_file: &str, arguments: Vec<OsString>) -> Result<Option<T>> {
    let sources = Sources::read(T::command(), default_file, arguments)?;
    match sources.matches.subcommand_name() {
        None => Ok(Some(T::from_arg_matches(&sources.matches)?)),
        Some(CONFIG) => Ok(std::io::Write::write_all(&mut std::io::stdout(), sources.describe().as_bytes())
            .map(|()| None)?),
        Some(other) => bail!("`{other}` comes before all flags"),
    }
}

/// What the file, the variables and the flags say together.
struct Sources {
    command: Command,
    matches: ArgMatches,
    /// The settings that the file decided, each with its place there.
    from_file: Vec<Line>,
}

struct Line {
    setting: clap::Id,
    place: String,
    flags: Vec<String>,
}

impl Sources {
    /// A bad flag or variable is a [`clap::Error`].
    fn read(command: Command, default_file: &str, arguments: Vec<OsString>) -> Result<Self> {
        let given = command.clone().ignore_errors(true).try_get_matches_from(&arguments)?;
        let default = || Some(PathBuf::from(default_file)).filter(|path| path.exists());
        let mut from_file = match given.get_one::<PathBuf>(CONFIG).cloned().or_else(default) {
            Some(path) => parse(&command, &path)?,
            None => Vec::new(),
        };
        from_file.retain(|line| {
            given.value_source(line.setting.as_str()).is_none_or(|source| source == ValueSource::DefaultValue)
        });
        let (program, flags) = arguments.split_at(arguments.len().min(1));
        let added = from_file.iter().flat_map(|line| &line.flags).map(OsString::from);
        let all = program.iter().cloned().chain(added).chain(flags.iter().cloned());
        Ok(Self { matches: command.clone().try_get_matches_from(all)?, command, from_file })
    }

    /// The settings in effect, as a file that gives the same, with where each came from.
    fn describe(&self) -> String {
        let mut text = String::new();
        for setting in settings(&self.command) {
            let (id, key) = (setting.get_id(), setting.get_long().unwrap_or_default());
            let values: Vec<_> = self.matches.get_raw(id.as_str()).into_iter().flatten().collect();
            let values: Vec<_> = values.iter().map(|value| value.to_string_lossy()).collect();
            let source = match (
                self.from_file.iter().find(|line| line.setting == *id),
                self.matches.value_source(id.as_str()),
            ) {
                (Some(line), _) => line.place.clone(),
                (_, Some(ValueSource::CommandLine)) => format!("--{key}"),
                (_, Some(ValueSource::EnvVariable)) => {
                    setting.get_env().unwrap_or_default().display().to_string()
                }
                _ => "the default".into(),
            };
            let value = match (setting.get_action(), &values[..]) {
                (ArgAction::SetTrue, _) => self.matches.get_flag(id.as_str()).to_string(),
                (ArgAction::Append, values) => {
                    format!("[{}]", values.iter().map(|value| literal(value)).collect::<Vec<_>>().join(", "))
                }
                (_, values) => values.first().map(|value| literal(value)).unwrap_or_default(),
            };
            let _ = match values.first() {
                None => writeln!(text, "# {key} is not set"),
                Some(value) if setting.is_hide_env_values_set() && !Path::new(&**value).is_file() => {
                    writeln!(text, "# {key} is set by {source}, and not shown")
                }
                Some(_) => writeln!(text, "{:43} # {source}", format!("{key} = {value}")),
            };
        }
        text
    }
}

fn literal(value: &str) -> String {
    value.parse().map_or_else(|_| toml::Value::from(value), toml::Value::Integer).to_string()
}

fn settings(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|setting| setting.get_env().is_some() && setting.get_id() != CONFIG)
}

fn parse(command: &Command, path: &Path) -> Result<Vec<Line>> {
    let text = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text =
        String::from_utf8(text).map_err(|_| anyhow!("{} is not UTF-8: save it as that", path.display()))?;
    let line_at = |offset: usize| text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
    let place = |offset| format!("{}:{}", path.display(), line_at(offset));
    // The parser's full message quotes the line, which may hold a secret.
    let table = DeTable::parse(&text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        anyhow!("{}: {}. A line reads: key = \"value\"", place(offset), error.message().trim())
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let mut lines: Vec<Line> = Vec::new();
    for (key, value) in entries {
        let place = place(key.span().start);
        let setting = find(command, key.get_ref()).with_context(|| place.clone())?;
        let flags = flags(setting, value.get_ref()).with_context(|| format!("{place}: {}", key.get_ref()))?;
        if let Some(earlier) = lines.iter().find(|line| line.setting == *setting.get_id()) {
            bail!("{place}: {} is already set at {}", key.get_ref(), earlier.place);
        }
        lines.push(Line { setting: setting.get_id().clone(), place, flags });
    }
    Ok(lines)
}

fn find<'a>(command: &'a Command, key: &str) -> Result<&'a Arg> {
    let wanted = key.trim().to_ascii_lowercase().replace('_', "-");
    let likeness = |setting: &&Arg| strsim::jaro(setting.get_long().unwrap_or_default(), &wanted);
    match settings(command).max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(setting) if setting.get_long() == Some(&wanted) => Ok(setting),
        _ if wanted == "api-key" => bail!("keys go in AENV_API_KEY, or in the data directory's file api-key"),
        Some(setting) if likeness(&setting) > 0.7 => {
            bail!("there is no setting {key:?}; did you mean {}?", setting.get_long().unwrap_or_default())
        }
        _ => {
            bail!("there is no setting {key:?}; `aenv-server config` lists them, and they need no [section]")
        }
    }
}

/// The flags that mean the same as a value, which the setting's parser has taken.
fn flags(setting: &Arg, value: &DeValue) -> Result<Vec<String>> {
    let values = match value {
        DeValue::Array(values) if matches!(setting.get_action(), ArgAction::Append) => {
            values.iter().map(|value| text_of(value.get_ref())).collect()
        }
        value => text_of(value).map(|text| vec![text]),
    }?;
    let flag = format!("--{}", setting.get_long().unwrap_or_default());
    let flags: Vec<_> = values.iter().map(|value| format!("{flag}={value}")).collect();
    let alone =
        setting.clone().env(None).requires(Resettable::Reset).required(false).action(ArgAction::Append);
    let parsed =
        Command::new("").no_binary_name(true).arg(alone).try_get_matches_from(&flags).map_err(|error| {
            let message = error.to_string();
            let message = message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            anyhow!("{}", message.split_whitespace().collect::<Vec<_>>().join(" "))
        })?;
    Ok(match setting.get_action() {
        ArgAction::SetTrue => {
            parsed.get_flag(setting.get_id().as_str()).then_some(flag).into_iter().collect()
        }
        _ => flags,
    })
}

fn text_of(value: &DeValue) -> Result<String> {
    Ok(match value {
        DeValue::String(text) => text.trim().to_owned(),
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())?.to_string(),
        DeValue::Float(number) => number.as_str().to_owned(),
        DeValue::Boolean(is_on) => is_on.to_string(),
        other => bail!(
            "it takes one value, and this is {} {}",
            if other.is_array() { "an" } else { "a" },
            other.type_str()
        ),
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::settings::Settings;

    /// What is in effect, or the error.
    fn read(text: &str, flags: &[&str]) -> String {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("aenv.toml");
        std::fs::write(&path, text).unwrap();
        let arguments = [&["aenv-server", "--config", path.to_str().unwrap()], flags, &["config"]].concat();
        // The one variable that tests can rely on stands in for a setting's own.
        let command = Settings::command().mut_arg("cluster_id", |setting| setting.env("CARGO_PKG_NAME"));
        let sources = Sources::read(command, "", arguments.into_iter().map(Into::into).collect());
        let outcome = sources.map_or_else(|error| format!("{error:#}"), |sources| sources.describe());
        outcome.replace(&format!("{}/", directory.path().display()), "")
    }

    fn line<'a>(described: &'a str, key: &str) -> Vec<&'a str> {
        let line = described.lines().find(|line| line.starts_with(&format!("{key} = "))).expect(described);
        line[key.len() + 3..].split('#').map(str::trim).collect()
    }

    #[test]
    fn a_flag_beats_a_variable_which_beats_the_file_which_beats_the_default() {
        let file = "warm-pool = 3\nmax-vcpus = 4\ncluster-id = 'filed'\nno-jail = true\nno-network = false";
        let described = read(file, &["--max-vcpus", "5"]);
        assert_eq!(line(&described, "warm-pool"), ["3", "aenv.toml:1"]);
        assert_eq!(line(&described, "max-vcpus"), ["5", "--max-vcpus"]);
        assert_eq!(line(&described, "cluster-id"), ["\"aenv-server\"", "CARGO_PKG_NAME"]);
        assert_eq!(line(&described, "no-jail"), ["true", "aenv.toml:4"]);
        assert_eq!(line(&described, "no-network"), ["false", "aenv.toml:5"]);
        assert_eq!(line(&described, "default-vcpus"), ["2", "the default"]);
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved_and_what_is_printed_reads_back() {
        let clean =
            read("max-memory = '8GiB'\nidle-timeout = '5m'\nlisten = ['[::1]:1', '127.0.0.1:2']\n", &[]);
        let untidy = "\u{feff}Max_Memory=\" 8GiB\\n\"  \r\n  IDLE-TIMEOUT = '5m'\r\nlisten = '[::1]:1,127.0.0.1:2'\r\n";
        assert_eq!(read(untidy, &[]), clean);
        assert_eq!(line(&read(&clean, &[]), "listen")[0], r#"["[::1]:1", "127.0.0.1:2"]"#);
    }

    #[test]
    fn a_mistake_is_named_by_file_line_and_fix() {
        for (text, expected) in [
            ("\nwarm-pol = 3", "aenv.toml:2: there is no setting \"warm-pol\"; did you mean warm-pool?"),
            ("\n\nmax-memory = 'lots'", "aenv.toml:3: max-memory: invalid value 'lots'"),
            ("on-timeout = 'stop'", "[possible values: kill, pause]"),
            ("max-memory = 8GiB", "A line reads: key = \"value\""),
            ("warm-pool = [1, 2]", "aenv.toml:1: warm-pool: it takes one value, and this is an array"),
            ("warm-pool = 1\nwarm_pool = 2", "aenv.toml:2: warm_pool is already set at aenv.toml:1"),
            ("[xyz]\nwarm-pool = 1", "they need no [section]"),
        ] {
            assert!(read(text, &[]).contains(expected), "{}", read(text, &[]));
        }
    }

    #[test]
    fn a_private_key_is_not_shown() {
        let described = read("tls-cert = 'chain'\ntls-key = 'hidden'", &[]);
        assert!(described.contains("# tls-key is set by aenv.toml:2") && !described.contains("hidden"));
    }
}
