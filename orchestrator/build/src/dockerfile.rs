//! Reading a Dockerfile into a plan. All that cannot be built is refused here, by its line.

use std::collections::BTreeMap;
use std::iter::{Peekable, Zip};
use std::ops::RangeFrom;
use std::str::Lines;

use crate::plan::{Action, Base, Command, Copy, Dialect, MAX_STEPS, Origin, Plan, Stage, Step, label};
use crate::word::{Budget, Syntax, Word};
use crate::{Result, invalid};

const PLATFORM: [(&str, &str); 4] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
const MAX_STAGES: usize = 256;
/// Of one instruction.
const MAX_HEREDOCS: usize = 64;
const MAX_SOURCES: usize = 1024;

/// A Dockerfile, with the choices that go with it.
#[derive(Default)]
pub struct Dockerfile {
    /// As it was saved.
    pub text: String,
    /// The hash of the upload that holds its context.
    pub context: Option<String>,
    /// Values for its ARGs.
    pub arguments: BTreeMap<String, String>,
    /// The stage to build, if not the last.
    pub target: Option<String>,
    /// The image to use in place of the first stage's.
    pub image: Option<String>,
}

/// What is wrong, without its line.
type Parsed<T> = std::result::Result<T, String>;

struct Heredoc {
    /// As it stands in the instruction: `<<-"EOF"`.
    marker: String,
    name: String,
    body: String,
}

struct Parser<'a> {
    file: &'a Dockerfile,
    lines: Peekable<Zip<RangeFrom<usize>, Lines<'a>>>,
    syntax: Syntax,
    /// The ARGs before the first stage.
    globals: BTreeMap<String, String>,
    stages: Vec<Stage>,
    names: Vec<Option<String>>,
    instructions: usize,
    budget: Budget,
}

impl Dockerfile {
    /// What it says to do.
    pub fn plan(&self) -> Result<Plan> {
        let globals = ["TARGET", "BUILD"]
            .iter()
            .flat_map(|side| PLATFORM.map(|(name, value)| (format!("{side}{name}"), value.into())));
        let text = self.text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let mut parser = Parser {
            file: self,
            lines: (1..).zip(text.lines()).peekable(),
            syntax: Syntax { escape: '\\', has_quotes: true },
            globals: globals.collect(),
            stages: Vec::new(),
            names: Vec::new(),
            instructions: 0,
            budget: Budget::default(),
        };
        parser.directives();
        while let Some((number, line)) = parser.logical_line() {
            parser
                .instruction(number, &line)
                .map_err(|problem| invalid(format!("Dockerfile line {number}: {problem}")))?;
        }
        if let Some(target) = &self.target {
            let place = parser
                .stage_named(target)
                .ok_or_else(|| invalid(format!("the Dockerfile has no stage {target:?}")))?;
            parser.stages.truncate(place + 1);
        }
        if parser.stages.is_empty() {
            return Err(invalid("Dockerfile line 1: there is no FROM"));
        }
        Ok(Plan::new(Dialect::Docker, parser.stages))
    }
}

fn at_most(max: usize, what: &str, count: usize) -> Parsed<()> {
    if count > max { Err(format!("there may be at most {max} {what}")) } else { Ok(()) }
}

fn is_blank(line: &str) -> bool {
    line.trim_start().chars().next().is_none_or(|first| first == '#')
}

fn first_word(text: &str) -> (&str, &str) {
    text.trim()
        .split_once(char::is_whitespace)
        .map_or((text.trim(), ""), |(first, rest)| (first, rest.trim()))
}

fn command(text: &str) -> Command {
    serde_json::from_str(text).map_or_else(|_| Command::Line(text.into()), Command::Argv)
}

impl Parser<'_> {
    fn directives(&mut self) {
        while let Some((name, value)) =
            self.lines.peek().and_then(|(_, line)| line.trim().strip_prefix('#')?.split_once('='))
        {
            if name.trim().eq_ignore_ascii_case("escape") && value.trim() == "`" {
                self.syntax.escape = '`';
            }
            self.lines.next();
        }
    }

    /// An instruction with its continuations, and the number of its first line.
    fn logical_line(&mut self) -> Option<(usize, String)> {
        let (number, first) = self.lines.find(|(_, line)| !is_blank(line))?;
        let mut text = first.trim().to_owned();
        while text.ends_with(self.syntax.escape) {
            text.pop();
            let Some((_, next)) = self.lines.find(|(_, line)| !is_blank(line)) else { break };
            text += next.trim_end();
        }
        Some((number, text))
    }

    fn heredocs(&mut self, text: &str) -> Parsed<Vec<Heredoc>> {
        let mut heredocs = Vec::new();
        for marker in self.syntax.split(text) {
            let Some(name) = marker.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<")
            else {
                continue;
            };
            let (strips_tabs, name) =
                (name.starts_with('-'), name.trim_start_matches('-').replace(['"', '\''], ""));
            if name.is_empty() || name.contains('<') {
                continue;
            }
            at_most(MAX_HEREDOCS, "here-documents in an instruction", heredocs.len() + 1)?;
            let mut body = String::new();
            loop {
                let (_, line) =
                    self.lines.next().ok_or_else(|| format!("the here-document lacks its closing {name}"))?;
                match if strips_tabs { line.trim_start_matches('\t') } else { line } {
                    line if line.trim_end() == name => break,
                    line => body.extend([line, "\n"]),
                }
            }
            heredocs.push(Heredoc { marker: marker.into(), name, body });
        }
        Ok(heredocs)
    }

    fn stage_named(&self, name: &str) -> Option<usize> {
        self.names
            .iter()
            .position(|own| own.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name.trim())))
    }

    fn expand_globals(&self, text: &str) -> Parsed<String> {
        self.expand(&self.syntax.word(text)?)
    }

    fn expand(&self, word: &Word) -> Parsed<String> {
        word.expand(&|name| self.globals.get(name).cloned(), &self.budget)
    }

    fn instruction(&mut self, number: usize, line: &str) -> Parsed<()> {
        self.instructions += 1;
        at_most(MAX_STEPS, "instructions", self.instructions)?;
        let (keyword, whole) = first_word(line);
        let (keyword, mut rest, mut flags) = (keyword.to_ascii_uppercase(), whole, Vec::new());
        while let Some(flag) = first_word(rest)
            .0
            .strip_prefix("--")
            .filter(|_| matches!(&*keyword, "FROM" | "RUN" | "COPY" | "ADD"))
        {
            flags.push(flag.split_once('=').unwrap_or((flag, "")));
            rest = first_word(rest).1;
        }
        let label = format!("{} (line {number})", label(&format!("{keyword} {whole}")));
        let action = match keyword.as_str() {
            "EXPOSE" | "VOLUME" | "LABEL" | "MAINTAINER" | "STOPSIGNAL" | "HEALTHCHECK" => Action::Ignore,
            "FROM" | "RUN" | "COPY" | "ADD" | "ENV" | "ARG" | "WORKDIR" | "USER" | "SHELL" | "CMD"
            | "ENTRYPOINT"
                if rest.is_empty() =>
            {
                return Err(format!("{keyword} needs arguments"));
            }
            "FROM" => return self.begin_stage(label, &flags, rest),
            "ARG" => Action::Arg(self.arguments(rest)?),
            "RUN" => self.run(&flags, rest)?,
            "COPY" | "ADD" => self.copy(keyword == "ADD", &flags, rest)?,
            "ENV" => self.variables(rest)?,
            "WORKDIR" => Action::Workdir(self.syntax.word(rest)?),
            "USER" => Action::User(self.syntax.word(rest)?),
            "SHELL" => match command(rest) {
                Command::Argv(shell) if !shell.is_empty() => Action::Shell(shell),
                _ => return Err(r#"SHELL takes a JSON list, such as ["/bin/bash", "-c"]"#.into()),
            },
            "CMD" => Action::Cmd(command(rest)),
            "ENTRYPOINT" => Action::Entrypoint(command(rest)),
            "ONBUILD" => return Err("ONBUILD is not supported".into()),
            _ => return Err(format!("{:?} is not an instruction", self::label(&keyword))),
        };
        match (self.stages.last_mut(), action) {
            (Some(stage), action) => stage.steps.push(Step { label, action, is_forced: false }),
            (None, Action::Arg(arguments)) => {
                for (name, value) in arguments {
                    let global = BTreeMap::from([(name, self.expand(&value)?)]);
                    aenv_sandbox::check_variables(&global)?;
                    self.globals.extend(global);
                }
            }
            (None, _) => return Err(format!("{keyword} comes before any FROM")),
        }
        Ok(())
    }

    fn begin_stage(&mut self, label: String, flags: &[(&str, &str)], rest: &str) -> Parsed<()> {
        at_most(MAX_STAGES, "stages", self.stages.len() + 1)?;
        for (flag, value) in flags {
            if *flag != "platform"
                || !matches!(&*self.expand_globals(value)?, "linux/amd64" | "linux/x86_64" | "amd64")
            {
                return Err(format!("--{flag}={value} is not supported: sandboxes are linux/amd64"));
            }
        }
        let (image, name) = match self.syntax.split(rest)[..] {
            [image] => (image, None),
            [image, word, name] if word.eq_ignore_ascii_case("as") && self.stage_named(name).is_none() => {
                (image, Some(name.into()))
            }
            _ => return Err("expected FROM IMAGE [AS NAME], with a name that no other stage has".into()),
        };
        let (image, label) = match self.file.image.as_ref().filter(|_| self.stages.is_empty()) {
            Some(image) => (image.clone(), self::label(&format!("FROM {image}"))),
            None => (self.expand_globals(image)?, label),
        };
        if image.is_empty() {
            return Err("the image's name is empty".into());
        }
        let base = self.stage_named(&image).map_or_else(|| Base::named(&image), Base::Stage);
        self.stages.push(Stage { label, base, steps: Vec::new() });
        self.names.push(name);
        Ok(())
    }

    /// One that has no value from anywhere stays unset.
    fn arguments(&self, rest: &str) -> Parsed<Vec<(String, Word)>> {
        let mut arguments = Vec::new();
        for argument in self.syntax.split(rest) {
            let (name, default) =
                argument.split_once('=').map_or((argument, None), |(name, value)| (name, Some(value)));
            let value = match (self.file.arguments.get(name), default) {
                (None, Some(default)) => Some(self.syntax.word(default)?),
                (given, _) => {
                    let value = given.or(self.globals.get(name));
                    self.budget.spend(value.map_or(0, String::len))?;
                    value.map(|value| Word::literal(value))
                }
            };
            arguments.extend(value.map(|value| (name.to_owned(), value)));
        }
        Ok(arguments)
    }

    fn variables(&self, rest: &str) -> Parsed<Action> {
        let pairs = match first_word(rest) {
            (name, value) if !name.contains('=') && !value.is_empty() => Some(vec![(name, value)]),
            _ => self.syntax.split(rest).into_iter().map(|pair| pair.split_once('=')).collect(),
        };
        let pairs = pairs.ok_or("expected ENV NAME=VALUE ...")?.into_iter();
        let pairs = pairs
            .map(|(name, value)| Ok((name.trim_matches(['"', '\'']).to_owned(), self.syntax.word(value)?)));
        pairs.collect::<Parsed<_>>().map(Action::Env)
    }

    fn run(&mut self, flags: &[(&str, &str)], rest: &str) -> Parsed<Action> {
        for (flag, value) in flags {
            // Without its cache a step is only slower.
            let is_cache = *flag == "mount" && value.split(',').any(|option| option == "type=cache");
            if !is_cache && !matches!((*flag, *value), ("network", "default" | "host") | ("security", _)) {
                return Err(format!("RUN --{flag}={value} is not supported"));
            }
        }
        let command = match (command(rest), &self.heredocs(rest)?[..]) {
            (Command::Argv(argv), _) if argv.is_empty() => return Err("RUN needs a command".into()),
            (command, []) => command,
            (_, [script]) if script.marker == rest && script.body.starts_with("#!") => {
                let run = r#"f=/dev/shm/script$$; printf %s "$0" >$f && chmod +x $f && $f; s=$?; rm -f $f; exit $s"#;
                Command::Argv(["/bin/sh", "-c", run, &script.body].map(Into::into).into())
            }
            (_, [script]) if script.marker == rest => Command::Line(script.body.clone()),
            (_, heredocs) => Command::Line(
                heredocs
                    .iter()
                    .fold(rest.into(), |line, Heredoc { body, name, .. }| format!("{line}\n{body}{name}")),
            ),
        };
        Ok(Action::Run { command, user: None })
    }

    fn copy(&mut self, is_add: bool, flags: &[(&str, &str)], rest: &str) -> Parsed<Action> {
        let heredocs = self.heredocs(rest)?;
        let (mut paths, syntax) = match command(rest) {
            Command::Argv(paths) => (paths, Syntax::PLAIN),
            Command::Line(_) => (self.syntax.split(rest).into_iter().map(Into::into).collect(), self.syntax),
        };
        let destination =
            paths.pop().filter(|_| !paths.is_empty()).ok_or("expected a source and a destination")?;
        at_most(MAX_SOURCES, "sources", paths.len())?;
        paths.retain(|path| heredocs.iter().all(|heredoc| heredoc.marker != *path));
        if is_add
            && paths.iter().any(|path| {
                path.starts_with("git@")
                    || path.contains("://") && path.split('#').any(|url| url.ends_with(".git"))
            })
        {
            return Err("ADD of a git repository is not supported: use RUN git clone".into());
        }
        let inline = heredocs.into_iter().map(|Heredoc { marker, name, body }| {
            Ok((
                name,
                if marker.contains(['"', '\'']) {
                    Word::literal(&body)
                } else {
                    Syntax::PLAIN.word(&body)?
                },
            ))
        });
        let mut copy = Copy {
            origin: Origin::Upload(self.file.context.clone().unwrap_or_default()),
            sources: paths.iter().map(|path| syntax.word(path)).collect::<Parsed<_>>()?,
            inline: inline.collect::<Parsed<_>>()?,
            destination: syntax.word(&destination)?,
            owner: None,
            mode: None,
            is_add,
            checksum: None,
        };
        for (flag, value) in flags {
            match *flag {
                "chown" => copy.owner = Some(self.syntax.word(value)?),
                "chmod" if value.contains('$') || u16::from_str_radix(value, 8).is_ok() => {
                    copy.mode = Some(self.syntax.word(value)?)
                }
                "checksum" if is_add => copy.checksum = Some(self.syntax.word(value)?),
                "link" => {}
                "from" if !is_add => {
                    let name = self.expand_globals(value)?;
                    copy.origin = Origin::Disk(match self.stage_named(&name).or(name.parse().ok()) {
                        Some(place) if place.saturating_add(1) < self.stages.len() => Base::Stage(place),
                        Some(_) => return Err(format!("--from={name} is not an earlier stage")),
                        None => Base::named(&name),
                    });
                }
                _ => return Err(format!("--{flag}={value} is not supported")),
            }
        }
        Ok(Action::Copy(Box::new(copy)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "# syntax=docker/dockerfile:1
ARG TAG=3
FROM python:$TAG AS build
ARG TAG
RUN make \\
    # a comment
    all
RUN cat <<ONE >a && cat <<-'TWO' >b
1
ONE
\t2
\tTWO
FROM build
ENV A=\"b c\" D=$A
COPY --from=build --chown=1:2 [\"a b\", \"/c/\"]
COPY <<EOF /etc/note
FROM $A
EOF
CMD [\"serve\"]
";

    fn stages(text: &str) -> Result<Vec<Stage>> {
        let arguments = [("TAG".to_owned(), "4".to_owned())].into();
        Ok(Dockerfile { text: text.into(), arguments, ..Default::default() }.plan()?.stages)
    }

    #[test]
    fn a_dockerfile_is_read_as_docker_reads_it() {
        let stages = stages(SAMPLE).unwrap();
        assert_eq!([&stages[0].base, &stages[1].base], [&Base::Image("python:4".into()), &Base::Stage(0)]);
        let run = |line: &str| Action::Run { command: Command::Line(line.into()), user: None };
        assert_eq!(stages[0].steps[1].action, run("make     all"));
        assert_eq!(stages[0].steps[2].action, run("cat <<ONE >a && cat <<-'TWO' >b\n1\nONE\n2\nTWO"));
        assert_eq!(stages[1].steps[3].label, r#"CMD ["serve"] (line 19)"#);
    }

    #[test]
    fn how_it_was_saved_does_not_count() {
        let lowered = ["RUN", "FROM p", "FROM b", "COPY", "ENV", "ARG"]
            .iter()
            .fold(SAMPLE.to_owned(), |text, word| text.replace(word, &word.to_lowercase()));
        let padded = SAMPLE.replace("\\\n", "\\ \t\n").replace("\nENV", "\n  ENV\t").replace("]\n", "]  \n");
        for text in
            [SAMPLE.replace('\n', "\r\n"), format!("\u{feff}{SAMPLE}"), SAMPLE.trim().into(), lowered, padded]
        {
            assert_eq!(stages(&text).unwrap(), stages(SAMPLE).unwrap(), "{text}");
        }
    }

    #[test]
    fn what_cannot_be_built_is_refused_by_its_line() {
        for (line, expected) in [
            ("RUNN x", "not an instruction"),
            ("ONBUILD RUN x", "not supported"),
            ("RUN --mount=type=secret,id=a x", "not supported"),
            ("RUN <<EOF", "closing EOF"),
            ("COPY a", "a source and a destination"),
            ("COPY --from=0 a b", "not an earlier stage"),
            ("ADD https://example.com/a.git#main /a", "git"),
            ("ENV A='b", "closing '"),
            ("ENV A", "NAME=VALUE"),
            ("SHELL bash -c", "JSON"),
            ("FROM --platform=linux/arm64 b", "linux/amd64"),
            ("USER", "needs arguments"),
        ] {
            let error = stages(&format!("FROM a\n\n{line}\n")).unwrap_err().to_string();
            assert!(error.starts_with("Dockerfile line 3: ") && error.contains(expected), "{error}");
        }
        assert!(
            stages("# nothing\nRUN x").unwrap_err().to_string().contains("line 2: RUN comes before any FROM")
        );
    }

    #[test]
    fn a_short_text_cannot_ask_for_much_memory_or_time() {
        aenv_test_cap::capped(128, || {
            let long = format!("ARG A={}\n", "a".repeat(100_000));
            for (text, expected) in [
                (
                    format!("FROM a\n{}", "RUN x\n".repeat(150_000)),
                    "line 4097: there may be at most 4096 instructions",
                ),
                ((0..50_000).map(|number| format!("FROM a AS s{number}\n")).collect(), "at most 256 stages"),
                (format!("FROM a\nCOPY {}", ". ".repeat(400_000)), "at most 1024 sources"),
                (
                    format!("FROM a\nRUN {}\n{}", "<<A ".repeat(100_000), "A\n".repeat(100_000)),
                    "at most 64 here-",
                ),
                (format!("ARG A=ha\n{}", "ARG A=$A$A\n".repeat(64)), "A takes more than 131072 bytes"),
                (format!("{long}FROM a\nARG {}", "A ".repeat(400_000)), "more than 4 MiB"),
                (
                    format!("{long}ARG {}", String::from_iter((0..80_000).map(|n| format!("B{n}=$A ")))),
                    "more than 4 MiB",
                ),
                (format!("{long}FROM ${{A##{}b}}", "*a".repeat(50_000)), "more than 4 MiB"),
                (format!("FROM {}", "${A:-".repeat(100_000)), "at most 16 deep"),
            ] {
                let error = stages(&text).unwrap_err().to_string();
                assert!(error.contains(expected), "{error:.200}");
            }
        });
    }
}
