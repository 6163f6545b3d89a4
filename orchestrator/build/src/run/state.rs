//! A stage as far as it has come, and the instructions that change only its configuration.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use aenv_image::{Hasher, Present, RunConfig, clean_path};
use aenv_store::Stack;
use aenv_types::{Egress, GuestSetup, Startup, check_variables};

use crate::plan::{Action, Command, Dialect, in_login_shell};
use crate::word::{Budget, Word};
use crate::{Result, invalid};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// E2B expands a value in a shell of root's, whatever the present account.
const E2B_VARIABLES: [(&str, &str); 4] =
    [("HOME", "/root"), ("USER", "root"), ("LOGNAME", "root"), ("SHELL", "/bin/bash")];
/// Of labels, ports, volumes and triggers together, as JSON.
const MAX_CONFIG_BYTES: usize = 1 << 20;
const SIGNALS: &str = "ABRT ALRM BUS CHLD CLD CONT FPE HUP ILL INT IO IOT KILL PIPE POLL PROF PWR QUIT SEGV STKFLT \
    STOP SYS TERM TRAP TSTP TTIN TTOU URG USR1 USR2 VTALRM WINCH XCPU XFSZ RTMIN RTMAX";

#[derive(Clone, Default)]
pub(super) struct State {
    pub disk: Stack,
    /// Whether its disk began empty.
    pub is_from_scratch: bool,
    pub setup: GuestSetup,
    /// Its variables are in `setup` until the build's end.
    pub config: RunConfig,
    /// Of an ARG and an ENV with one name the later holds, so an ENV removes its name from these.
    arguments: BTreeMap<String, String>,
    /// Whether the stage has a CMD of its own.
    has_cmd: bool,
    pub startup: Startup,
    /// The policy of the snapshot that it started from.
    pub egress: Egress,
    /// The present step's.
    pub budget: Arc<Budget>,
}

impl State {
    pub fn new(disk: Stack, setup: GuestSetup, config: RunConfig) -> State {
        State { disk, setup, config: RunConfig { env: None, ..config }, ..Default::default() }
    }

    /// How a stage starts that is FROM this one. It has the ARGs too, but below every ENV.
    pub fn child(&self) -> State {
        let mut child = State { has_cmd: false, ..self.clone() };
        child.arguments.retain(|name, _| name != "PATH" && !self.setup.env.contains_key(name));
        child
    }

    /// What a RUN is given.
    pub fn variables(&self) -> BTreeMap<String, String> {
        self.setup.env.clone().into_iter().chain(self.arguments.clone()).collect()
    }

    pub fn expand(&self, word: &Word) -> Result<String> {
        self.expand_or(word, &[]).map_err(invalid)
    }

    pub fn expand_or(&self, word: &Word, defaults: &[(&str, &str)]) -> Result<String, String> {
        let value_of = |name: &str| {
            let mut defaults = defaults.iter().chain(&[("PATH", DEFAULT_PATH)]);
            let set = self.arguments.get(name).or(self.setup.env.get(name)).cloned();
            set.or_else(|| defaults.find(|(own, _)| *own == name).map(|(_, value)| value.to_string()))
        };
        word.expand(&value_of, &self.budget)
    }

    pub fn expand_all(&self, words: &[Word]) -> Result<Vec<String>> {
        words.iter().map(|word| self.expand(word)).collect()
    }

    /// A clean path from the root. A relative one starts at the working directory.
    pub fn absolute(&self, path: &str) -> String {
        let path = Path::new(self.setup.default_workdir.as_deref().unwrap_or("/")).join(path);
        format!("/{}", String::from_utf8_lossy(&clean_path(path.as_os_str().as_encoded_bytes())))
    }

    pub fn argv(&self, dialect: Dialect, command: &Command) -> Vec<String> {
        match (command, dialect) {
            (Command::Argv(argv), _) => argv.clone(),
            (Command::Line(line), Dialect::E2b) => in_login_shell(line),
            (Command::Line(line), Dialect::Docker) => {
                let shell = self.config.shell.clone().filter(|shell| !shell.is_empty());
                [shell.unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]), vec![line.clone()]].concat()
            }
        }
    }

    pub fn user(&self) -> &str {
        self.setup.default_user.as_deref().unwrap_or_default()
    }

    /// The start of a step's cache key. Its number rises whenever a step's meaning changes.
    pub fn hasher(&self) -> Hasher {
        let mut hasher = Hasher::default();
        hasher.add("step 2").add(layer_ids(&self.disk));
        hasher
    }

    /// That of an image of this stage.
    pub fn final_config(&self) -> RunConfig {
        let mut variables = self.setup.env.clone();
        variables.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        let env = variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
        RunConfig { env: Some(env), ..self.config.clone() }
    }

    /// Does all of an instruction but what it does to the disk.
    pub fn configure(&mut self, dialect: Dialect, action: &Action) -> Result<()> {
        let some = |argv: Vec<String>| Some(argv).filter(|argv| !argv.is_empty());
        match action {
            Action::Env(pairs) => {
                let pairs =
                    self.expand_pairs(pairs, if dialect == Dialect::E2b { &E2B_VARIABLES } else { &[] })?;
                self.arguments.retain(|name, _| !pairs.contains_key(name));
                self.setup.env.extend(pairs);
                check_variables(&self.setup.env).map_err(invalid)?;
            }
            Action::Arg(pairs) => {
                for (name, value) in pairs {
                    self.arguments.insert(name.clone(), self.expand(value)?);
                }
                check_variables(&self.arguments).map_err(invalid)?;
            }
            Action::Workdir(path) => {
                self.config.working_dir = Some(self.absolute(&self.expand(path)?));
                self.setup.default_workdir.clone_from(&self.config.working_dir);
            }
            Action::User(name) => {
                self.config.user = Some(self.expand(name)?).filter(|name| !name.is_empty());
                let unnamed = if dialect == Dialect::Docker { "root" } else { "" };
                self.setup.default_user = self.config.user.clone().or(Some(unnamed.into()));
            }
            Action::Shell(shell) => self.config.shell = Some(shell.clone()),
            Action::Cmd(command) => {
                (self.config.cmd, self.has_cmd) = (some(self.argv(dialect, command)), true);
                self.start_by_command();
            }
            Action::Entrypoint(command) => {
                self.config.entrypoint = some(self.argv(dialect, command));
                self.config.cmd.take_if(|_| !self.has_cmd);
                self.start_by_command();
            }
            Action::Label(pairs) => self.config.labels.extend(self.expand_pairs(pairs, &[])?),
            Action::Expose(words) => {
                for port in self.expand_all(words)?.iter().flat_map(|ports| ports.split_whitespace()) {
                    let (numbers, protocol) =
                        ports(port).ok_or_else(|| invalid(format!("{port:.200?} is not a port")))?;
                    self.budget.spend(numbers.len() * 16).map_err(|_| invalid("it names too many ports"))?;
                    self.config
                        .exposed_ports
                        .extend(numbers.map(|number| (format!("{number}/{protocol}"), Present {})));
                }
            }
            Action::Volume(paths) => {
                let paths = self.expand_all(paths)?;
                if paths.iter().any(|path| path.trim().is_empty()) {
                    return Err(invalid("a volume's path is empty"));
                }
                self.config.volumes.extend(paths.into_iter().map(|path| (path, Present {})));
            }
            Action::StopSignal(signal) => match self.expand(signal)? {
                signal if is_signal(&signal) => self.config.stop_signal = Some(signal),
                signal => return Err(invalid(format!("{signal:.200?} is not a signal"))),
            },
            Action::Healthcheck(check) => self.config.healthcheck = Some(check.clone()),
            Action::OnBuild(trigger) => self.config.on_build.push(trigger.clone()),
            Action::Run(_) | Action::Copy(_) | Action::Ignore => {}
        }
        if matches!(action, Action::Label(_) | Action::Expose(_) | Action::Volume(_) | Action::OnBuild(_))
            && serde_json::to_vec(&self.config).is_ok_and(|json| json.len() > MAX_CONFIG_BYTES)
        {
            return Err(invalid(format!(
                "the image's configuration takes more than {} MiB",
                MAX_CONFIG_BYTES >> 20
            )));
        }
        Ok(())
    }

    fn expand_pairs(
        &self,
        pairs: &[(Word, Word)],
        defaults: &[(&str, &str)],
    ) -> Result<BTreeMap<String, String>> {
        let expand = |word| self.expand_or(word, defaults).map_err(invalid);
        pairs.iter().map(|(name, value)| Ok((expand(name)?, expand(value)?))).collect()
    }

    /// An image's own CMD is not started: it is mostly a shell or a prompt.
    fn start_by_command(&mut self) {
        let argv = Vec::from_iter(self.config.entrypoint.iter().chain(&self.config.cmd).flatten().cloned());
        self.startup.command = Some(argv).filter(|argv| !argv.is_empty());
        // Docker builds an image whatever its command would do.
        self.startup.may_fail = true;
    }
}

/// Tells a disk from every other.
pub(super) fn layer_ids(disk: &Stack) -> String {
    disk.iter().map(|layer| layer.id().to_string()).collect()
}

/// Reads `80`, `53/udp` or `8000-8010`. As in Docker, a host's address and port before it are dropped.
fn ports(text: &str) -> Option<(std::ops::RangeInclusive<u16>, String)> {
    let text = text.rsplit(':').next()?.to_ascii_lowercase();
    let (numbers, protocol) = text.split_once('/').unwrap_or((&text, "tcp"));
    let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
    let numbers = first.parse().ok()?..=last.parse().ok()?;
    (!numbers.is_empty() && ["tcp", "udp", "sctp"].contains(&protocol)).then(|| (numbers, protocol.into()))
}

fn is_signal(text: &str) -> bool {
    let upper = text.to_ascii_uppercase();
    let name = upper.trim_start_matches("SIG").split(['+', '-']).next().unwrap_or_default();
    text.parse::<u8>().is_ok_and(|number| number > 0) || SIGNALS.split(' ').any(|known| known == name)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::plan::Base;
    use crate::{Dockerfile, Plan};

    /// The last stage, if every image has `A=image`, an entrypoint and a command.
    fn follow(plan: &Plan) -> Result<State> {
        let config = json!({ "Env": ["A=image"], "Entrypoint": ["entry"], "Cmd": ["cmd"] });
        let (config, mut stages) =
            (serde_json::from_value::<RunConfig>(config).unwrap(), Vec::<State>::new());
        for stage in &plan.stages {
            let mut state = match stage.base {
                Base::Stage(place) => stages[place].child(),
                _ => State::new(Stack::new(), crate::images::setup_of(&config), config.clone()),
            };
            stage.steps.iter().try_for_each(|step| state.configure(plan.dialect, &step.action))?;
            stages.push(state);
        }
        Ok(stages.pop().unwrap())
    }

    fn built(text: &str) -> Result<State> {
        let arguments = [("GIVEN".to_owned(), "given".to_owned())].into();
        follow(&Dockerfile { text: text.into(), arguments, ..Default::default() }.plan()?)
    }

    #[test]
    fn arguments_have_dockers_scope() {
        for (text, name, expected) in [
            ("FROM x AS a\nARG V=1\nFROM a", "V", Some("1")),
            ("FROM x AS a\nARG V=1\nFROM x", "V", None),
            ("ARG V=1\nFROM x", "V", None),
            ("ARG V=1\nFROM x\nARG V", "V", Some("1")),
            ("FROM x\nARG V=1\nARG V", "V", Some("1")),
            ("FROM x\nARG V=1 W=${V}2", "W", Some("12")),
            ("FROM x\nENV V=$GIVEN", "V", Some("")),
            ("FROM x\nARG GIVEN=default", "GIVEN", Some("given")),
            ("FROM x\nARG A=later", "A", Some("later")),
            ("FROM x\nARG A", "A", Some("image")),
            ("FROM x\nARG A=arg\nENV A=env", "A", Some("env")),
            ("FROM x AS a\nARG A=later\nFROM a", "A", Some("image")),
            ("FROM x\nENV A=new V=$A", "V", Some("image")),
            ("FROM x\nENV ${A}_name=1", "image_name", Some("1")),
            ("FROM x\nARG TARGETARCH", "TARGETARCH", Some("amd64")),
            ("ARG V=$TARGETSTAGE\nFROM x AS Last\nARG V", "V", Some("last")),
        ] {
            assert_eq!(built(text).unwrap().variables().get(name).map(|value| &**value), expected, "{text}");
        }
        assert_eq!(built("FROM x\nARG A=later").unwrap().setup.env["A"], "image");
    }

    #[test]
    fn an_entrypoint_drops_the_command_that_it_inherited() {
        for (text, expected) in [
            ("FROM x", None),
            ("FROM x\nCMD [\"a\"]", Some("entry a")),
            ("FROM x\nENTRYPOINT [\"e\"]", Some("e")),
            ("FROM x\nCMD [\"a\"]\nENTRYPOINT [\"e\"]", Some("e a")),
            ("FROM x AS a\nCMD [\"a\"]\nFROM a\nENTRYPOINT [\"e\"]", Some("e")),
            ("FROM x\nSHELL [\"bash\", \"-c\"]\nENTRYPOINT []\nCMD a b", Some("bash -c a b")),
            ("FROM x\nENTRYPOINT []", None),
        ] {
            assert_eq!(
                built(text).unwrap().startup.command.map(|argv| argv.join(" ")).as_deref(),
                expected,
                "{text}"
            );
        }
    }

    #[test]
    fn the_configuration_is_an_images() {
        let text = "FROM x\nARG P=\"81 53/UDP\"\nEXPOSE 8-9 $P\nLABEL \"a b\"=$A\nVOLUME [\"/v\"]\nSTOPSIGNAL SIGRTMIN+3\n\
            WORKDIR a\nWORKDIR ../b/\nUSER 1:2\nHEALTHCHECK --interval=1m0.5s --retries=2 CMD up\nONBUILD RUN a\n";
        let expected = json!({
            "Env": ["A=image", format!("PATH={DEFAULT_PATH}")], "User": "1:2", "WorkingDir": "/b",
            "Entrypoint": ["entry"], "Cmd": ["cmd"], "OnBuild": ["RUN a"], "Labels": { "a b": "image" },
            "ExposedPorts": { "8/tcp": {}, "9/tcp": {}, "81/tcp": {}, "53/udp": {} }, "Volumes": { "/v": {} },
            "StopSignal": "SIGRTMIN+3",
            "Healthcheck": { "Test": ["CMD-SHELL", "up"], "Interval": 60_500_000_000_u64, "Retries": 2 },
        });
        assert_eq!(json!(built(text).unwrap().final_config()), expected);
        for (line, expected) in [
            ("EXPOSE http", "not a port"),
            ("STOPSIGNAL SIGNONE", "not a signal"),
            ("VOLUME $NO", "empty"),
            ("EXPOSE 1-65535 1-65535/udp", "more than 1 MiB"),
            (&format!("EXPOSE {}", "1-65535 ".repeat(100_000)), "too many ports"),
        ] {
            let error = built(&format!("FROM x\n{line}")).err().unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn e2bs_values_are_expanded_as_root() {
        let mut plan = Plan::from(Some("x"), None).unwrap();
        plan.add_step("USER", &["web".into()], None, false).unwrap();
        plan.add_step("ENV", &["P".into(), "$HOME/bin:$A".into()], None, false).unwrap();
        assert_eq!(follow(&plan).unwrap().setup.env["P"], "/root/bin:image");
        assert_eq!(built("FROM x\nENV P=$HOME/bin").unwrap().setup.env["P"], "/bin");
    }
}
