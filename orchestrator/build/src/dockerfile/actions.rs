//! What each instruction within a stage means.

use aenv_image::Healthcheck;

use super::lines::{self, Flags, Instruction, Reader, first_word};
use super::{Parsed, Scope, at_most};
use crate::mode::Mode;
use crate::mount::{Mount, NO_AGENT, boolean};
use crate::plan::{Action, Command, Copy, Exec, Origin, label};
use crate::remote::{NO_SSH, Remote};
use crate::word::{Budget, Syntax, Word};

/// Of one instruction.
const MAX_SOURCES: usize = 1024;
/// Where Docker has a here-document that is a program.
const SCRIPT_DIRECTORY: &str = "/dev/pipes";

/// Reads one instruction.
pub(super) struct Interpreter<'a> {
    pub scope: &'a Scope,
    /// That of the stage which it is in.
    pub place: usize,
    pub syntax: Syntax,
    pub budget: &'a Budget,
    /// Why it cannot be carried out here, though Docker could. That is no fault in a stage that is not built.
    pub unsupported: Option<String>,
}

fn command(text: &str) -> Command {
    serde_json::from_str(text).map_or_else(|_| Command::Line(text.into()), Command::Argv)
}

fn unknown_flag(keyword: &str, name: &str) -> String {
    format!("{keyword} has no flag --{name:.200}, or not with that value")
}

impl Interpreter<'_> {
    pub fn action(&mut self, instruction: &Instruction) -> Parsed<Action> {
        let (keyword, text) = (&*instruction.keyword, &*instruction.text);
        let takes_flags = matches!(keyword, "RUN" | "COPY" | "ADD" | "HEALTHCHECK");
        let (flags, text) = if takes_flags { lines::flags(text, self.syntax)? } else { (Flags::new(), text) };
        let action = match keyword {
            "CMD" => Action::Cmd(command(text)),
            "ENTRYPOINT" => Action::Entrypoint(command(text)),
            "RUN" | "COPY" | "ADD" | "ENV" | "ARG" | "WORKDIR" | "USER" | "SHELL" | "LABEL" | "EXPOSE"
            | "VOLUME" | "STOPSIGNAL" | "HEALTHCHECK" | "ONBUILD" | "MAINTAINER"
                if text.is_empty() =>
            {
                return Err(format!("{keyword} needs arguments"));
            }
            "RUN" => self.run(instruction, flags, text)?,
            "COPY" | "ADD" => self.copy(instruction, flags, text)?,
            "ARG" => Action::Arg(self.arguments(text)?),
            "ENV" => Action::Env(self.pairs(keyword, text)?),
            "LABEL" => Action::Label(self.pairs(keyword, text)?),
            "WORKDIR" => Action::Workdir(self.syntax.word(text)?),
            "USER" => Action::User(self.syntax.word(text)?),
            "STOPSIGNAL" => Action::StopSignal(self.syntax.word(text)?),
            "EXPOSE" => Action::Expose(self.paths(text)?),
            "VOLUME" => Action::Volume(self.paths(text)?),
            "SHELL" => match command(text) {
                Command::Argv(shell) if !shell.is_empty() => Action::Shell(shell),
                _ => return Err(r#"SHELL takes a JSON list, such as ["/bin/bash", "-c"]"#.into()),
            },
            "HEALTHCHECK" => Action::Healthcheck(healthcheck(flags, text)?),
            "ONBUILD" => {
                let trigger = instruction.with_heredocs(text);
                read_trigger(&trigger).map(|_| Action::OnBuild(trigger))?
            }
            "MAINTAINER" => Action::Ignore,
            _ => return Err(format!("{:?} is not an instruction", label(keyword))),
        };
        Ok(action)
    }

    /// One that has no value from anywhere stays as it is.
    fn arguments(&self, text: &str) -> Parsed<Vec<(String, Word)>> {
        let mut arguments = Vec::new();
        for argument in self.syntax.split(text) {
            let (name, default) =
                argument.split_once('=').map_or((argument, None), |(name, value)| (name, Some(value)));
            let value = match (self.scope.arguments.get(name), default) {
                (None, Some(default)) => Some(self.syntax.word(default)?),
                (given, _) => {
                    let value = given.or(self.scope.globals.get(name));
                    self.budget.spend(value.map_or(0, String::len))?;
                    value.map(|value| Word::literal(value))
                }
            };
            arguments.extend(value.map(|value| (name.to_owned(), value)));
        }
        Ok(arguments)
    }

    fn pairs(&self, keyword: &str, text: &str) -> Parsed<Vec<(Word, Word)>> {
        let first = self.syntax.split(text).next().unwrap_or_default();
        let pairs = match text[first.len()..].trim() {
            value if !first.contains('=') && !value.is_empty() => Some(vec![(first, value)]),
            _ => self
                .syntax
                .split(text)
                .map(|pair| pair.split_once('=').filter(|pair| !pair.0.is_empty()))
                .collect(),
        };
        let pairs = pairs.ok_or_else(|| format!("expected {keyword} NAME=VALUE ..."))?;
        pairs
            .into_iter()
            .map(|(name, value)| Ok((self.syntax.word(name)?, self.syntax.word(value)?)))
            .collect()
    }

    /// A JSON list, or words.
    fn paths(&self, text: &str) -> Parsed<Vec<Word>> {
        match command(text) {
            Command::Argv(paths) => paths.iter().map(|path| self.listed_path(path)).collect(),
            Command::Line(_) => self.syntax.split(text).map(|path| self.syntax.word(path)).collect(),
        }
    }

    /// Quotes count in a JSON list too, but one that stands alone is text.
    fn listed_path(&self, path: &str) -> Parsed<Word> {
        self.syntax.word(path).or_else(|_| Syntax::Plain.word(path))
    }

    /// Gives what a check found, unless that is only a limit of ours.
    fn note_if_unsupported<T>(&mut self, checked: Parsed<T>) -> Parsed<()> {
        match checked {
            Err(problem) if [NO_AGENT, NO_SSH].contains(&&*problem) => self.unsupported = Some(problem),
            other => drop(other?),
        }
        Ok(())
    }

    fn run(&mut self, instruction: &Instruction, flags: Flags, text: &str) -> Parsed<Action> {
        let mut exec = Exec::new(command(text));
        match (&exec.command, &instruction.heredocs[..]) {
            (Command::Argv(argv), _) if argv.is_empty() => return Err("RUN needs a command".into()),
            (_, []) => {}
            (_, [script]) if script.marker == text && script.body().starts_with("#!") => {
                let name = script.name.replace(|c: char| !c.is_alphanumeric() && !"._-".contains(c), "_");
                let path = format!("{SCRIPT_DIRECTORY}/{name}");
                (exec.command, exec.script) = (Command::Line(path.clone()), Some((path, script.body())));
            }
            (_, [script]) if script.marker == text => exec.command = Command::Line(script.body()),
            _ => exec.command = Command::Line(instruction.with_heredocs(text)),
        }
        for (name, value) in &flags {
            match (&**name, value.as_deref()) {
                ("mount", Some(options)) => exec.mounts.push(self.mount(options)?),
                ("network", Some(network @ ("default" | "host" | "none"))) => {
                    exec.is_offline = network == "none"
                }
                // A step has its own kernel, and so every privilege.
                ("security", Some("sandbox" | "insecure")) => {}
                ("device", Some(device)) => {
                    if device.split(',').any(|option| matches!(option, "required" | "required=true")) {
                        let problem = "is not supported: a microVM has none of the host's devices";
                        self.unsupported = Some(format!("RUN --device={device:.200} {problem}"));
                    }
                }
                _ => return Err(unknown_flag("RUN", name)),
            }
        }
        Ok(Action::Run(Box::new(exec)))
    }

    fn mount(&mut self, text: &str) -> Parsed<Mount> {
        let mut mount = Mount { from: None, context: self.scope.context(), options: Vec::new() };
        // As in a CSV file, quotes keep a comma in its field.
        let mut is_quoted = false;
        let is_gap = |c| {
            is_quoted ^= c == '"';
            c == ',' && !is_quoted
        };
        for option in text.split(is_gap).filter(|option| !option.is_empty()) {
            let option =
                option.strip_prefix('"').and_then(|option| option.strip_suffix('"')).unwrap_or(option);
            let (name, value) = option.split_once('=').unwrap_or((option, "true"));
            match name.to_ascii_lowercase() {
                name if name == "from" => mount.from = Some(self.origin(value)?),
                name => mount.options.push((name, self.syntax.word(value)?)),
            }
        }
        if mount.options.iter().all(|(_, value)| value.as_literal().is_some()) {
            self.note_if_unsupported(
                mount.understood(&|word| Ok(word.as_literal().unwrap_or_default().into())),
            )?;
        }
        Ok(mount)
    }

    fn origin(&self, name: &str) -> Parsed<Origin> {
        self.scope.origin(&self.scope.expand(&self.syntax.word(name)?, self.budget)?, self.place)
    }

    fn copy(&mut self, instruction: &Instruction, flags: Flags, text: &str) -> Parsed<Action> {
        let Instruction { keyword, heredocs, .. } = instruction;
        let is_heredoc = |path: &str| heredocs.iter().any(|heredoc| heredoc.marker == path);
        let mut sources = match command(text) {
            Command::Argv(_) => self.paths(text)?,
            Command::Line(_) if lines::words(text, self.syntax).last().is_some_and(is_heredoc) => Vec::new(),
            Command::Line(_) => {
                let paths = lines::words(text, self.syntax).filter(|path| !is_heredoc(path));
                paths.take(MAX_SOURCES + 2).map(|path| self.syntax.word(path)).collect::<Parsed<_>>()?
            }
        };
        let destination = sources.pop().filter(|_| sources.len() + heredocs.len() > 0);
        at_most(MAX_SOURCES, "sources", sources.len())?;
        let mut copy = Copy::new(
            self.scope.context(),
            sources,
            destination.ok_or("expected a source and a destination")?,
        );
        copy.is_add = keyword == "ADD";
        for heredoc in heredocs {
            let body = heredoc.body();
            let body =
                if heredoc.is_quoted() { Word::literal(&body) } else { Syntax::Heredoc.word(&body)? };
            copy.inline.push((heredoc.name.clone(), body));
        }
        for (name, value) in &flags {
            let is_on = || boolean(&format!("--{name}"), value.as_deref().unwrap_or("true"));
            match (&**name, value.as_deref(), copy.is_add) {
                ("chown", Some(owner), _) => copy.owner = Some(self.syntax.word(owner)?),
                ("chmod", Some(mode), _) => copy.mode = Some(self.syntax.word(mode)?),
                ("exclude", Some(pattern), _) => copy.excluded.push(Syntax::Plain.word(pattern)?),
                ("link", ..) => copy.is_link = is_on()?,
                ("from", Some(""), false) => {}
                ("from", Some(name), false) => copy.origin = self.origin(name)?,
                ("parents", _, false) => copy.has_parents = is_on()?,
                ("checksum", Some(checksum), true) => copy.checksum = Some(self.syntax.word(checksum)?),
                ("keep-git-dir", _, true) => copy.keeps_git_dir = is_on()?,
                ("unpack", _, true) => copy.unpacks = Some(is_on()?),
                _ => return Err(unknown_flag(keyword, name)),
            }
        }
        copy.mode
            .as_ref()
            .and_then(Word::as_literal)
            .filter(|mode| !mode.is_empty())
            .map(Mode::parse)
            .transpose()?;
        for source in copy.sources.iter().filter_map(Word::as_literal) {
            match Remote::parse(source) {
                Ok(Some(_)) if !copy.is_add => return Err("COPY takes no address; ADD does".into()),
                checked => self.note_if_unsupported(checked)?,
            }
        }
        Ok(Action::Copy(Box::new(copy)))
    }
}

/// The instruction that follows an ONBUILD.
pub(super) fn read_trigger(text: &str) -> Parsed<Instruction> {
    let mut reader = Reader::new(text);
    match (reader.instruction()?, reader.instruction()?) {
        (Some(Instruction { keyword, .. }), _) if matches!(&*keyword, "ONBUILD" | "FROM" | "MAINTAINER") => {
            Err(format!("{keyword} cannot follow ONBUILD"))
        }
        (Some(instruction), None) => Ok(instruction),
        _ => Err("ONBUILD takes one instruction".into()),
    }
}

fn healthcheck(flags: Flags, text: &str) -> Parsed<Healthcheck> {
    let (kind, rest) = first_word(text);
    let test = match (&*kind.to_ascii_uppercase(), command(rest)) {
        ("NONE", _) if rest.is_empty() => {
            return Ok(Healthcheck { test: vec!["NONE".into()], ..Default::default() });
        }
        ("CMD", Command::Argv(argv)) if !argv.is_empty() => [vec!["CMD".into()], argv].concat(),
        ("CMD", Command::Line(line)) if !line.is_empty() => vec!["CMD-SHELL".into(), line],
        _ => return Err("expected HEALTHCHECK NONE, or HEALTHCHECK CMD and a command".into()),
    };
    let mut check = Healthcheck { test, ..Default::default() };
    for (name, value) in &flags {
        let value = value.as_deref().unwrap_or_default();
        let (field, number) = match &**name {
            "interval" => (&mut check.interval, nanoseconds(value)),
            "timeout" => (&mut check.timeout, nanoseconds(value)),
            "start-period" => (&mut check.start_period, nanoseconds(value)),
            "start-interval" => (&mut check.start_interval, nanoseconds(value)),
            "retries" => (&mut check.retries, value.parse().ok()),
            _ => return Err(unknown_flag("HEALTHCHECK", name)),
        };
        *field = number.ok_or_else(|| unknown_flag("HEALTHCHECK", name))?;
    }
    Ok(check)
}

/// A duration as Go writes it, such as `1m30s` or `0.5s`.
fn nanoseconds(mut text: &str) -> Option<u64> {
    let is_numeral = |c: char| c.is_ascii_digit() || c == '.';
    let units = [("ns", 1.0), ("us", 1e3), ("µs", 1e3), ("ms", 1e6), ("s", 1e9), ("m", 60e9), ("h", 3600e9)];
    let mut total = 0.0;
    while !matches!(text, "" | "0") {
        let (number, rest) = text.split_at(text.find(|c| !is_numeral(c))?);
        let (unit, rest) = rest.split_at(rest.find(is_numeral).unwrap_or(rest.len()));
        total += number.parse::<f64>().ok()? * units.iter().find(|(name, _)| *name == unit)?.1;
        text = rest;
    }
    Some(total.round() as u64)
}
