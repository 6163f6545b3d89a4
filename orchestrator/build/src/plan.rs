//! What a build is to do, whether E2B's steps or a Dockerfile said it.

use aenv_image::{Credentials, Healthcheck};
use aenv_types::Startup;

use crate::mount::Mount;
pub(crate) use crate::origin::{Base, Origin};
use crate::word::{Syntax, Word};
use crate::{Init, Result, Secrets, invalid};
use std::collections::BTreeMap;

const MAX_LABEL_CHARS: usize = 200;
/// A Dockerfile's instructions, or E2B's steps.
pub(crate) const MAX_STEPS: usize = 4096;

/// Whose conventions hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Dialect {
    /// Steps start as `user`, at home, in a login shell. Accounts are made as they are named.
    E2b,
    /// Steps start as the image says, in `/bin/sh`.
    Docker,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Command {
    /// For the shell.
    Line(String),
    Argv(Vec<String>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Copy {
    pub origin: Origin,
    pub sources: Vec<Word>,
    /// Files that the Dockerfile holds itself: their names and contents.
    pub inline: Vec<(String, Word)>,
    pub destination: Word,
    pub owner: Option<Word>,
    pub mode: Option<Word>,
    pub excluded: Vec<Word>,
    /// `--parents`: each source keeps its directories.
    pub has_parents: bool,
    /// `--link`: the files are put on top of what is there, as a layer would be.
    pub is_link: bool,
    /// As ADD does: archives are unpacked, and URLs downloaded.
    pub is_add: bool,
    /// Whether archives are unpacked, if it is not left to where they come from.
    pub unpacks: Option<bool>,
    pub keeps_git_dir: bool,
    /// What a download's SHA-256, or a repository's commit, must be.
    pub checksum: Option<Word>,
}

impl Copy {
    /// With no flags.
    pub fn new(origin: Origin, sources: Vec<Word>, destination: Word) -> Copy {
        Copy {
            origin,
            sources,
            inline: Vec::new(),
            destination,
            owner: None,
            mode: None,
            excluded: Vec::new(),
            has_parents: false,
            is_link: false,
            is_add: false,
            unpacks: None,
            keeps_git_dir: false,
            checksum: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Exec {
    pub command: Command,
    /// In place of the present account.
    pub user: Option<String>,
    pub mounts: Vec<Mount>,
    /// The path and the text of a here-document that is the program to run.
    pub script: Option<(String, String)>,
    pub is_offline: bool,
}

impl Exec {
    /// With no flags.
    pub fn new(command: Command) -> Exec {
        Exec { command, user: None, mounts: Vec::new(), script: None, is_offline: false }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    Run(Box<Exec>),
    Copy(Box<Copy>),
    Env(Vec<(Word, Word)>),
    /// Variables for the build alone.
    Arg(Vec<(String, Word)>),
    Workdir(Word),
    User(Word),
    Shell(Vec<String>),
    Cmd(Command),
    Entrypoint(Command),
    Label(Vec<(Word, Word)>),
    Expose(Vec<Word>),
    Volume(Vec<Word>),
    StopSignal(Word),
    Healthcheck(Healthcheck),
    /// An instruction's text, for the builds that start from this stage.
    OnBuild(String),
    /// Changes nothing.
    Ignore,
}

impl Action {
    /// The stages, images and templates that it takes files from.
    pub fn bases(&self) -> Vec<&Base> {
        let origins = match self {
            Action::Copy(copy) => vec![&copy.origin],
            Action::Run(exec) => exec.mounts.iter().filter_map(|mount| mount.from.as_ref()).collect(),
            _ => Vec::new(),
        };
        origins
            .into_iter()
            .filter_map(|origin| if let Origin::Disk(base) = origin { Some(base) } else { None })
            .collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Step {
    /// How the log and a failure name it.
    pub label: String,
    pub action: Action,
    pub is_forced: bool,
}

pub(crate) fn label(text: &str) -> String {
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    if line.chars().count() > MAX_LABEL_CHARS { format!("{line:.MAX_LABEL_CHARS$}...") } else { line }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stage {
    pub label: String,
    pub base: Base,
    pub steps: Vec<Step>,
}

impl Stage {
    /// The places of those that it starts from or takes files from.
    pub fn earlier_stages(&self) -> impl Iterator<Item = usize> {
        let bases = self.steps.iter().flat_map(|step| step.action.bases()).chain([&self.base]);
        bases.filter_map(|base| if let Base::Stage(place) = base { Some(*place) } else { None })
    }
}

/// What a build is to do.
pub struct Plan {
    pub(crate) dialect: Dialect,
    /// The last is the template.
    pub(crate) stages: Vec<Stage>,
    /// Whether steps run even if they are cached.
    pub is_forced: bool,
    /// Whether a Dockerfile's command, or the start command of the template that it builds on, is started.
    pub starts_cmd: bool,
    /// The account for the registry of the first stage's image.
    pub account: Option<Credentials>,
    /// What is PID 1 in its sandboxes.
    pub init: Init,
    /// What its steps may mount.
    pub secrets: Secrets,
    /// The recording that its steps add to, or are answered from.
    pub recording: Option<aenv_types::RecordingUse>,
    /// What the ONBUILD triggers of its bases are read in. With none, they are kept and not run.
    pub(crate) scope: Option<Scope>,
    pub(crate) startup: Startup,
    /// What is put on the last stage's disk, which has Docker.
    pub(crate) compose: Option<Project>,
}

pub(crate) fn in_login_shell(line: &str) -> Vec<String> {
    ["/bin/bash", "-l", "-c", line].map(Into::into).into()
}

impl Plan {
    pub(crate) fn new(dialect: Dialect, stages: Vec<Stage>) -> Plan {
        Plan {
            dialect,
            stages,
            is_forced: false,
            starts_cmd: true,
            account: None,
            init: Init::default(),
            secrets: Secrets::default(),
            recording: None,
            scope: None,
            startup: Startup::default(),
            compose: None,
        }
    }

    /// A plan of E2B's kind, as yet without steps. With neither an image nor a template, it is from `base`.
    pub fn from(image: Option<&str>, template: Option<&str>) -> Result<Plan> {
        let (name, base) = match (image, template) {
            (Some(_), Some(_)) => return Err(invalid("give fromImage or fromTemplate, not both")),
            (Some(image), None) => (image, Base::named(image)),
            (None, template) => {
                (template.unwrap_or("base"), Base::Template(template.unwrap_or("base").into()))
            }
        };
        Ok(Plan::new(
            Dialect::E2b,
            vec![Stage { label: label(&format!("FROM {name}")), base, steps: Vec::new() }],
        ))
    }

    /// Adds one of E2B's steps.
    pub fn add_step(
        &mut self,
        kind: &str,
        arguments: &[String],
        files_hash: Option<String>,
        is_forced: bool,
    ) -> Result<()> {
        let kind = kind.trim().to_ascii_uppercase();
        let number = self.stages.iter().map(|stage| stage.steps.len()).sum::<usize>() + 1;
        if number > MAX_STEPS {
            return Err(invalid(format!("a build has at most {MAX_STEPS} steps")));
        }
        let given = |place: usize| arguments.get(place).filter(|value| !value.is_empty());
        let literal = |place| given(place).map(|value| Word::literal(value));
        let action = match (kind.as_str(), arguments, files_hash) {
            ("RUN", [line, ..], _) => Action::Run(Box::new(Exec {
                user: given(1).cloned(),
                ..Exec::new(Command::Line(line.clone()))
            })),
            ("COPY" | "ADD", [source, destination, ..], Some(hash)) => Action::Copy(Box::new(Copy {
                owner: literal(2),
                mode: literal(3),
                ..Copy::new(Origin::Upload(hash), vec![Word::literal(source)], Word::literal(destination))
            })),
            ("ENV" | "ARG", pairs, _) if pairs.len() % 2 == 0 => {
                let value = |text: &str| Syntax::Plain.word(text).unwrap_or_else(|_| Word::literal(text));
                Action::Env(pairs.chunks(2).map(|pair| (Word::literal(&pair[0]), value(&pair[1]))).collect())
            }
            ("WORKDIR", [path, ..], _) => Action::Workdir(Word::literal(path)),
            ("USER", [name, ..], _) => Action::User(Word::literal(name)),
            ("EXPOSE" | "VOLUME" | "LABEL", ..) => Action::Ignore,
            _ => {
                return Err(invalid(format!(
                    "step {number}: {kind:?} is unknown, or lacks arguments or a filesHash"
                )));
            }
        };
        let step = Step { label: label(&format!("{kind} {}", arguments.join(" "))), action, is_forced };
        self.stages.last_mut().into_iter().for_each(|stage| stage.steps.push(step.clone()));
        Ok(())
    }

    /// Sets the start command, in place of a Dockerfile's, and how to tell that it is ready.
    pub fn start_with(
        &mut self,
        command: Option<&str>,
        ready_command: Option<&str>,
        ready_port: Option<u16>,
    ) {
        let argv = |line: Option<&str>| line.filter(|line| !line.trim().is_empty()).map(in_login_shell);
        self.startup = Startup {
            command: argv(command),
            ready_command: argv(ready_command),
            ready_port,
            ..Startup::default()
        };
    }
}

/// What the names in a Dockerfile's instructions mean.
pub(crate) struct Scope {
    /// Those that the client gave.
    pub arguments: BTreeMap<String, String>,
    /// The ARGs before the first stage.
    pub globals: BTreeMap<String, String>,
    /// Of every stage, in lower case.
    pub stage_names: Vec<Option<String>>,
    pub context: Option<String>,
    pub named_contexts: BTreeMap<String, NamedContext>,
}

/// What a build does once it has the disk with Docker.
pub(crate) struct Project {
    /// Where the upload goes in the guest.
    pub root: String,
    /// The first file's directory, from which relative paths count.
    pub workdir: String,
    /// The template's variables.
    pub variables: BTreeMap<String, String>,
    pub arguments: BTreeMap<String, String>,
    /// They copy the upload into the present directory.
    pub copy: Vec<Step>,
}

/// What a name in FROM or `--from` is made to mean.
#[derive(Clone)]
pub enum NamedContext {
    /// An image or a template.
    Image(String),
    /// The upload with this hash.
    Files(String),
}
