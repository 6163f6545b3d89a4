//! Reading a Dockerfile into a plan. All that is wrong with its text is refused here, by its line.
//!
//! The rules are BuildKit's. Where that fails on a text whose meaning is plain, this reads it.

mod actions;
mod lines;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use self::actions::{Interpreter, read_trigger};
use self::lines::{Instruction, Reader};
use crate::plan::NamedContext;
use crate::plan::Scope;
use crate::plan::{Action, Base, Copy, Dialect, MAX_STEPS, Origin, Plan, Stage, Step, label};
use crate::word::{Budget, Syntax, Word};
use crate::{Result, invalid};

const PLATFORM: [(&str, &str); 5] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("OSVERSION", ""), ("ARCH", "amd64"), ("VARIANT", "")];
/// Every RUN has these if they are given, in both letter cases, with no ARG.
const PROXIES: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];
const MAX_STAGES: usize = 256;

/// A Dockerfile, with the choices that go with it.
#[derive(Default)]
pub struct Dockerfile {
    /// As it was saved.
    pub text: String,
    /// The hash of the upload that holds its context.
    pub context: Option<String>,
    /// What stands in for the images and the stages with these names.
    pub named_contexts: BTreeMap<String, NamedContext>,
    /// Values for its ARGs.
    pub arguments: BTreeMap<String, String>,
    /// The stage to build, if not the last.
    pub target: Option<String>,
    /// The image to use in place of the first stage's.
    pub image: Option<String>,
}

/// What is wrong, without its line.
type Parsed<T> = std::result::Result<T, String>;

fn at_most(max: usize, what: &str, count: usize) -> Parsed<()> {
    if count > max { Err(format!("there may be at most {max} {what}")) } else { Ok(()) }
}

fn at_line(number: usize) -> impl Fn(String) -> crate::Error {
    move |problem| invalid(format!("Dockerfile line {number}: {problem}"))
}

/// An image's name without what Docker would add to it.
fn short_name(name: &str) -> String {
    let name = name.trim().trim_start_matches("docker.io/").trim_start_matches("library/");
    name.trim_end_matches(":latest").to_ascii_lowercase()
}

impl Scope {
    fn new(file: &Dockerfile, stage_names: Vec<Option<String>>) -> Scope {
        let target =
            file.target.clone().or(stage_names.last().cloned().flatten()).unwrap_or("default".into());
        let platform = |side| PLATFORM.map(|(name, value)| (format!("{side}{name}"), value.into()));
        let globals =
            ["TARGET", "BUILD"].into_iter().flat_map(platform).chain([("TARGETSTAGE".into(), target)]);
        let or_given = |(name, value): (String, String)| {
            (name.clone(), file.arguments.get(&name).cloned().unwrap_or(value))
        };
        Scope {
            arguments: file.arguments.clone(),
            globals: globals.map(or_given).collect(),
            stage_names,
            context: file.context.clone(),
            named_contexts: file
                .named_contexts
                .iter()
                .map(|(name, named)| (short_name(name), named.clone()))
                .collect(),
        }
    }

    fn expand(&self, word: &Word, budget: &Budget) -> Parsed<String> {
        word.expand(&|name| self.globals.get(name).cloned(), budget)
    }

    fn context(&self) -> Origin {
        Origin::Upload(self.context.clone().unwrap_or_default())
    }

    /// The last stage with this name before the one at `end`.
    fn stage_named(&self, name: &str, end: usize) -> Option<usize> {
        let name = Some(name.trim().to_ascii_lowercase());
        self.stage_names[..end].iter().rposition(|own| *own == name)
    }

    fn named_context(&self, name: &str) -> Option<Origin> {
        Some(match self.named_contexts.get(&short_name(name))? {
            NamedContext::Image(image) => Origin::Disk(Base::named(image)),
            NamedContext::Files(hash) => Origin::Upload(hash.clone()),
        })
    }

    /// What a FROM means by `name`, in the stage at `place`.
    fn base(&self, name: &str, place: usize) -> Origin {
        let stage = self.stage_named(name, place).map(|earlier| Origin::Disk(Base::Stage(earlier)));
        stage.or_else(|| self.named_context(name)).unwrap_or_else(|| Origin::Disk(Base::named(name)))
    }

    /// What a `--from` means by it.
    fn origin(&self, name: &str, place: usize) -> Parsed<Origin> {
        let stage = self.stage_named(name, place).or(self.stage_named(name, self.stage_names.len()));
        match stage.or(name.parse().ok()) {
            Some(earlier) if earlier < place => Ok(Origin::Disk(Base::Stage(earlier))),
            Some(_) => Err(format!("--from={name:.200} is not an earlier stage")),
            None => Ok(self.base(name, place)),
        }
    }

    /// The steps that a base's ONBUILD triggers add to the stage at `place`.
    pub fn triggered(&self, triggers: &[String], place: usize) -> Parsed<Vec<Step>> {
        let budget = &Budget::default();
        let step = |trigger: &String| {
            let label = label(&format!("ONBUILD {}", trigger.lines().next().unwrap_or_default()));
            let mut interpreter =
                Interpreter { scope: self, place, syntax: Syntax::Quoted('\\'), budget, unsupported: None };
            let action = read_trigger(trigger).and_then(|instruction| interpreter.action(&instruction));
            let action = interpreter
                .unsupported
                .map_or(action, Err)
                .map_err(|problem| format!("{label}: {problem}"))?;
            Ok(Step { label, action, is_forced: false })
        };
        triggers.iter().map(step).collect()
    }

    /// The variables that name proxies. They are in no cache key.
    pub fn proxies(&self) -> BTreeMap<String, String> {
        let given = self.arguments.iter().filter(|(name, _)| PROXIES.contains(&&*name.to_ascii_uppercase()));
        let spellings = |name: &String| [name.to_ascii_uppercase(), name.to_ascii_lowercase()];
        given.flat_map(|(name, value)| spellings(name).map(|name| (name, value.clone()))).collect()
    }
}

/// A FROM.
struct Start<'a> {
    platform: Option<String>,
    image: &'a str,
    name: Option<String>,
}

impl Start<'_> {
    fn read(text: &str, syntax: Syntax) -> Parsed<Start<'_>> {
        let (mut flags, text) = lines::flags(text, syntax)?;
        if let Some((name, _)) = flags.iter().find(|(name, _)| name != "platform") {
            return Err(format!("FROM has no flag --{name:.200}"));
        }
        let platform = flags.pop().and_then(|(_, value)| value);
        match Vec::from_iter(syntax.split(text).take(4))[..] {
            [image] => Ok(Start { platform, image, name: None }),
            [image, word, name] if word.eq_ignore_ascii_case("as") => {
                Ok(Start { platform, image, name: Some(name.to_ascii_lowercase()) })
            }
            _ => Err("expected FROM IMAGE [AS NAME]".into()),
        }
    }
}

fn is_our_platform(platform: &str) -> bool {
    let platform = platform.to_ascii_lowercase();
    let architecture = platform.strip_prefix("linux/").unwrap_or(&platform).split('/').next();
    matches!(architecture, Some("linux" | "amd64" | "x86_64" | "x86-64"))
}

struct Parser<'a> {
    file: &'a Dockerfile,
    scope: Scope,
    syntax: Syntax,
    budget: Budget,
    stages: Vec<Stage>,
    /// Whether a named context stands in for the present stage.
    is_replaced: bool,
    /// By a stage's place: the first line that cannot be carried out here, and why.
    unsupported: BTreeMap<usize, (usize, String)>,
}

impl Dockerfile {
    /// What it says to do.
    pub fn plan(&self) -> Result<Plan> {
        let text = self.text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let mut reader = Reader::new(&text);
        let (instructions, stage_names) = read_all(&mut reader).map_err(at_line(reader.number))?;
        let mut parser = Parser {
            file: self,
            scope: Scope::new(self, stage_names),
            syntax: reader.syntax,
            budget: Budget::default(),
            stages: Vec::new(),
            is_replaced: false,
            unsupported: BTreeMap::new(),
        };
        for (number, instruction) in &instructions {
            parser.instruction(*number, instruction).map_err(at_line(*number))?;
        }
        let Parser { scope, mut stages, mut unsupported, .. } = parser;
        if let Some(target) = &self.target {
            let place = scope.stage_named(target, stages.len());
            stages.truncate(
                1 + place.ok_or_else(|| invalid(format!("the Dockerfile has no stage {target:?}")))?,
            );
        }
        if stages.is_empty() {
            return Err(at_line(1)("there is no FROM".into()));
        }
        if let Some((number, why)) = needed(&stages).into_iter().find_map(|place| unsupported.remove(&place))
        {
            return Err(at_line(number)(why));
        }
        // This is how `aenv pull` asks for an image as it is, which runs no triggers.
        let is_pull = self.image.is_some() && self.text == "FROM scratch";
        Ok(Plan { scope: (!is_pull).then_some(scope), ..Plan::new(Dialect::Docker, stages) })
    }
}

/// An instruction, after the number of its first line.
type Numbered = (usize, Instruction);

/// Also gives the stages' names, which instructions before them may use.
fn read_all(reader: &mut Reader) -> Parsed<(Vec<Numbered>, Vec<Option<String>>)> {
    let (mut instructions, mut stage_names) = (Vec::new(), Vec::new());
    reader.directives()?;
    while let Some(instruction) = reader.instruction()? {
        at_most(MAX_STEPS, "instructions", instructions.len() + 1)?;
        if instruction.keyword == "FROM" {
            at_most(MAX_STAGES, "stages", stage_names.len() + 1)?;
            stage_names.push(Start::read(&instruction.text, reader.syntax)?.name);
        }
        instructions.push((reader.number, instruction));
    }
    Ok((instructions, stage_names))
}

/// The places of the stages that the last one needs, as far as their own instructions say.
fn needed(stages: &[Stage]) -> BTreeSet<usize> {
    let mut needed = BTreeSet::from([stages.len() - 1]);
    for (place, stage) in stages.iter().enumerate().rev() {
        if needed.contains(&place) {
            needed.extend(stage.earlier_stages());
        }
    }
    needed
}

impl Parser<'_> {
    fn instruction(&mut self, number: usize, instruction: &Instruction) -> Parsed<()> {
        let Instruction { keyword, text, .. } = instruction;
        let label = format!("{} (line {number})", label(&format!("{keyword} {text}")));
        if keyword == "FROM" {
            return self.begin_stage(number, label, Start::read(text, self.syntax)?);
        }
        let (place, syntax, budget) = (self.stages.len().saturating_sub(1), self.syntax, &self.budget);
        let mut interpreter = Interpreter { scope: &self.scope, place, syntax, budget, unsupported: None };
        let (action, unsupported) = (interpreter.action(instruction)?, interpreter.unsupported);
        match (self.stages.last_mut(), action) {
            (Some(_), _) if self.is_replaced => {}
            (Some(stage), action) => {
                stage.steps.push(Step { label, action, is_forced: false });
                if let Some(why) = unsupported {
                    self.unsupported.entry(place).or_insert((number, why));
                }
            }
            (None, Action::Arg(arguments)) => {
                for (name, value) in arguments {
                    let global = BTreeMap::from([(name, self.scope.expand(&value, budget)?)]);
                    aenv_types::check_variables(&global)?;
                    self.scope.globals.extend(global);
                }
            }
            (None, _) => return Err(format!("{keyword} comes before any FROM")),
        }
        Ok(())
    }

    fn begin_stage(&mut self, number: usize, mut label: String, start: Start) -> Parsed<()> {
        let place = self.stages.len();
        let expand = |text: &str| self.scope.expand(&self.syntax.word(text)?, &self.budget);
        if let Some(platform) =
            start.platform.as_deref().map(expand).transpose()?.filter(|name| !is_our_platform(name))
        {
            let why = format!("--platform={platform:.200} is not supported: sandboxes are linux/amd64");
            self.unsupported.insert(place, (number, why));
        }
        let image = match self.file.image.as_ref().filter(|_| place == 0) {
            Some(image) => {
                label = self::label(&format!("FROM {image}"));
                image.clone()
            }
            None => expand(start.image)?,
        };
        if image.is_empty() {
            return Err("the image's name is empty".into());
        }
        let replacement = start.name.and_then(|name| self.scope.named_context(&name));
        self.is_replaced = replacement.is_some();
        self.stages.push(match replacement.unwrap_or_else(|| self.scope.base(&image, place)) {
            Origin::Disk(base) => Stage { label, base, steps: Vec::new() },
            files => {
                let copy = Copy::new(files, vec![Word::literal(".")], Word::literal("/"));
                let step =
                    Step { label: label.clone(), action: Action::Copy(Box::new(copy)), is_forced: false };
                Stage { label, base: Base::named("scratch"), steps: vec![step] }
            }
        });
        Ok(())
    }
}
