//! The fuzzing harness for Dockerfiles.
#![allow(clippy::unwrap_used)]

use aenv_fuzz_kit::{Harness, allocating_at_most, texts};

use crate::Dockerfile;
use crate::plan::{Action, Base, Command, Stage};
use crate::word::{Budget, Word};

/// A refusal names a line; how the file was saved does not count; a plan takes memory in proportion to its file,
/// and is one that a build can follow.
pub const DOCKERFILES: Harness = Harness { seeds, run };

fn seeds() -> Vec<Vec<u8>> {
    texts(&[
        "ARG TAG=3 GIVEN\nFROM --platform=$BUILDPLATFORM python:${TAG%.*} AS build\nARG TAG\nFROM build\n\
         COPY --from=build --chown=1:2 --chmod=644 [\"a b\", \"/c/\"]\n",
        "FROM a\nRUN --mount=type=cache,target=/c,mode=700 --network=none make \\\n  # a comment\n  all\nRUN [\"true\"]\nEXPOSE 80\n",
        "FROM a\nRUN cat <<ONE >a && cat <<-'TWO' >b\n1\nONE\n\t2\n\tTWO\nRUN <<EOF\n#!/bin/sh\nEOF\n",
        "FROM template://a\nENV A=\"b c\" D=${GIVEN:-'x'}${NO:+y} E=${GIVEN##*[.]}\nENV F ${GIVEN:?unset}\n",
        "# escape=`\nFROM a\nWORKDIR /a`\n/b\nUSER $GIVEN\nSHELL [\"sh\"]\nCMD a\nENTRYPOINT [\"b\"]\n",
        "FROM a\nADD --checksum=sha256:0 --link https://a.test/b c* /d/\nCOPY <<EOF /note\n$GIVEN\nEOF\n",
        "FROM a AS b\nONBUILD RUN cat << 'E'\n1\nE\nLABEL a=${GIVEN//?./\\/} \"b c\"=d\nVOLUME [\"/v\"]\nSTOPSIGNAL 9\n\
         HEALTHCHECK --interval=1m2.5s CMD up\nFROM b\nRUN --mount=from=b,src=/a,\\\"dst=/b,c\\\",rw $((1 << 2))\n",
        "FROM a\nADD --keep-git-dir https://a.test/b.git?tag=v1#:c /d\nCOPY --parents --exclude=*.c --chmod=u+x a/./b /\n",
        "ARG GIVEN\nARG A=$GIVEN$GIVEN\nARG A=$A$A$A$A\nARG A=$A$A$A$A\nARG B=${A%%*x?}\nFROM $A\nARG A A\n",
    ])
}

fn stages(text: String) -> Result<Vec<Stage>, String> {
    let arguments = [("GIVEN".to_owned(), "3.11.2".to_owned())].into();
    let plan = Dockerfile { text, arguments, ..Default::default() }.plan();
    plan.map(|plan| plan.stages).map_err(|error| error.to_string())
}

fn words(action: &Action) -> Vec<&Word> {
    match action {
        Action::Env(pairs) | Action::Label(pairs) => {
            pairs.iter().flat_map(|pair| [&pair.0, &pair.1]).collect()
        }
        Action::Arg(pairs) => pairs.iter().map(|pair| &pair.1).collect(),
        Action::Workdir(word) | Action::User(word) | Action::StopSignal(word) => vec![word],
        Action::Expose(words) | Action::Volume(words) => words.iter().collect(),
        Action::Run(exec) => {
            exec.mounts.iter().flat_map(|mount| &mount.options).map(|option| &option.1).collect()
        }
        Action::Copy(copy) => {
            let options = [&copy.owner, &copy.mode, &copy.checksum].into_iter().flatten();
            let inline = copy.inline.iter().map(|file| &file.1);
            copy.sources.iter().chain([&copy.destination]).chain(options).chain(inline).collect()
        }
        _ => Vec::new(),
    }
}

fn run(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input).replace('\r', "\n");
    let plain = allocating_at_most((8 << 20) + 1024 * text.len(), || stages(text.clone()));
    assert_eq!(stages(format!("\u{feff}{}", text.replace('\n', "\r\n"))), plain);
    let stages = match plain {
        Ok(stages) => stages,
        Err(error) => {
            let number =
                error.strip_prefix("Dockerfile line ").and_then(|rest| rest.split(':').next()).unwrap();
            assert!((1..=text.lines().count().max(1)).contains(&number.parse().unwrap()), "{error}");
            return false;
        }
    };
    for (place, Stage { base, steps, .. }) in stages.iter().enumerate() {
        let is_earlier = |base: &Base| !matches!(base, Base::Stage(other) if *other >= place);
        assert!(is_earlier(base));
        for step in steps {
            assert!(step.action.bases().into_iter().all(is_earlier));
            match &step.action {
                Action::Run(exec) => assert_ne!(exec.command, Command::Argv(Vec::new())),
                Action::Shell(argv) => assert!(!argv.is_empty()),
                _ => {}
            }
            for word in words(&step.action) {
                let value_of = |name: &str| (name != "NO").then(|| "1.é/*".repeat(name.len() - 1));
                let _ = allocating_at_most(8 << 20, || word.expand(&value_of, &Budget::default()));
            }
        }
    }
    true
}

#[test]
fn seeded_dockerfile() {
    aenv_fuzz_kit::target(&[(DOCKERFILES, 2000)]);
}
