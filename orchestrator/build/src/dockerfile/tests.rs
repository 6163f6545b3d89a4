//! Dockerfiles, and the plans or the refusals that they give.

use super::*;
use crate::plan::{Command, Exec};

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
    let run = |line: &str| Action::Run(Box::new(Exec::new(Command::Line(line.into()))));
    assert_eq!(stages[0].steps[1].action, run("make     all"));
    assert_eq!(stages[0].steps[2].action, run("cat <<ONE >a && cat <<-'TWO' >b\n1\nONE\n\t2\nTWO"));
    assert_eq!(stages[1].steps[3].label, r#"CMD ["serve"] (line 19)"#);
}

fn only_action(text: &str) -> Action {
    let mut steps = stages(&format!("FROM a\n{text}")).unwrap().remove(0).steps;
    assert_eq!(steps.len(), 1, "{text}");
    steps.remove(0).action
}

#[test]
fn here_documents_are_found_in_every_form() {
    for text in [
        "cat >/f << 'EOF'\nFROM b\nEOF",
        "cat <<\"E F\" | cat\n\n# text\nE F",
        "cat 3<<-\tEOF\n\ta \\\nEOF",
        "grep '((' $((1 + 2)) <<EOF\nFROM b\nEOF",
        "cat <<- EOF\n\ta\nEOF",
        "echo $((1 << 2)) $(( 1 <<2 )) '<<A' <<<b",
        "echo \\\\",
    ] {
        let expected = Action::Run(Box::new(Exec::new(Command::Line(text.into()))));
        assert_eq!(only_action(&format!("RUN {text}\n")), expected);
        assert_eq!(only_action(&format!("ONBUILD RUN {text}\n")), Action::OnBuild(format!("RUN {text}")));
    }
    let Action::Copy(copy) = only_action("COPY a << 'B' <<-C /d/\n$b\nB\n\tc\n\tC") else { panic!() };
    assert_eq!(copy.sources, [Word::literal("a")]);
    assert_eq!(copy.inline, [("B".into(), Word::literal("$b\n")), ("C".into(), Word::literal("c\n"))]);
}

#[test]
fn directives_count_only_at_the_top() {
    let workdir = |top: &str| {
        stages(&format!("{top}\nFROM a\nWORKDIR a`\\\n")).map(|stages| stages[0].steps[0].action.clone())
    };
    assert_eq!(workdir("# syntax=a\n#  ESCAPE = `").unwrap(), Action::Workdir(Word::literal("a\\")));
    assert_eq!(workdir("# other=a\n# escape=`").unwrap(), Action::Workdir(Word::literal("a`")));
    assert!(
        workdir("# escape=`\n# escape=`").unwrap_err().to_string().contains("line 2: there may be only one")
    );
}

#[test]
fn a_stage_that_is_not_built_may_need_what_is_not_here() {
    let text =
        "FROM --platform=linux/arm64 a AS on-arm64\nRUN --mount=type=ssh,required x\nFROM a AS on-amd64\n";
    assert_eq!(stages(&format!("{text}FROM on-$TARGETARCH")).unwrap()[2].base, Base::Stage(1));
    assert!(stages(&format!("{text}RUN --mount=from=on-arm64,dst=/a x")).is_err());
}

#[test]
fn named_contexts_replace_images_and_stages() {
    let text =
        "FROM docker.io/library/a:latest\nFROM b AS c\nRUN x\nFROM files\nCOPY --from=files a b".into();
    let image = |name: &str| NamedContext::Image(name.into());
    let named = [("a", image("one")), ("c", image("two")), ("files", NamedContext::Files("hash".into()))];
    let named_contexts = named.map(|(name, context)| (name.into(), context)).into();
    let stages = Dockerfile { text, named_contexts, ..Default::default() }.plan().unwrap().stages;
    let bases = stages.iter().map(|stage| (stage.base.clone(), stage.steps.len()));
    assert!(
        bases.eq([("one", 0), ("two", 0), ("scratch", 2)].map(|(name, steps)| (Base::named(name), steps)))
    );
    assert!(
        matches!(&stages[2].steps[1].action, Action::Copy(copy) if copy.origin == Origin::Upload("hash".into()))
    );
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
        ("ONBUILD FROM x", "cannot follow ONBUILD"),
        ("RUN --mount=type=ssh,required x", "SSH agent"),
        ("RUN --device=gpu,required x", "host's devices"),
        ("RUN --mount=type=cache x", "needs a target"),
        ("RUN --mount=type=tmpfs,target=/a,uid=1 x", "no option \"uid\""),
        ("RUN --network=other x", "no flag --network"),
        ("COPY --chmod=rwx a b", "not a mode"),
        ("COPY --unpack a b", "no flag --unpack"),
        ("COPY https://example.com/a b", "ADD does"),
        ("COPY --from=later a b\nFROM a AS later", "not an earlier stage"),
        ("HEALTHCHECK --interval=5 CMD x", "--interval"),
        ("RUN <<EOF", "closing EOF"),
        ("COPY a", "a source and a destination"),
        ("COPY --from=0 a b", "not an earlier stage"),
        ("ADD git@example.com:a.git /a", "SSH agent"),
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
    aenv_test_support::cap::capped(128, || {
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
