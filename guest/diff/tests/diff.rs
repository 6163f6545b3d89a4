//! Random edits of a real ext4 disk, made by `debugfs`. The candidates must give what reading everything gives, and
//! `git apply` must turn the old files into the new.
#![expect(clippy::unwrap_used, reason = "this is a test")]

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use aenv_diff::{Candidates, Change, Depth, Error, Kind, Tree, candidates, compare, write_patch};
use proptest::prelude::*;
use tempfile::TempDir;

const BLOCK: usize = 4096;

fn run(program: &str, arguments: &[&str], directory: &Path, input: &[u8]) -> String {
    let mut command = Command::new(program);
    command
        .args(arguments)
        .current_dir(directory)
        .env("GIT_CEILING_DIRECTORIES", directory.parent().unwrap());
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

/// The disks `old` and `new`, which begin the same.
struct Disks(TempDir);

impl Disks {
    /// `/dN/fM` for three of each, `/d0/deep/f0`, a second name of `/d2/f2` in `/d0`, and `/many` with `many` files.
    fn new(many: usize) -> Disks {
        let disks = Disks(tempfile::tempdir().unwrap());
        let seed = disks.path("seed");
        for directory in ["d0", "d1", "d2", "d0/deep", "many"] {
            fs::create_dir_all(seed.join(directory)).unwrap();
            for file in 0..if directory == "many" { many } else { 3 } {
                fs::write(seed.join(format!("{directory}/f{file}")), format!("{directory}\n{file}\n"))
                    .unwrap();
            }
        }
        fs::hard_link(seed.join("d2/f2"), seed.join("d0/twin")).unwrap();
        run(
            "mke2fs",
            &["-qtext4", "-b4096", "-N1024", "-g1024", "-dseed", "old", "12M"],
            disks.0.path(),
            b"",
        );
        fs::copy(disks.path("old"), disks.path("new")).unwrap();
        disks
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn edit(&self, script: &str) -> String {
        run("debugfs", &["-w", "-f", "-", "new"], self.0.path(), script.as_bytes())
    }

    /// Changes a file's first byte, and nothing else on the disk.
    fn overwrite(&self, path: &str, byte: u8) {
        let listing = self.edit(&format!("stat {path}\nbmap {path} 0\n"));
        let block = listing.lines().last().unwrap().parse::<u64>().ok().filter(|block| *block > 0);
        if let Some(block) = block.filter(|_| listing.contains("Type: regular")) {
            let disk = File::options().write(true).open(self.path("new")).unwrap();
            disk.write_all_at(&[byte], block * BLOCK as u64).unwrap();
        }
    }

    fn changed(&self) -> Vec<Range<u64>> {
        let [old, new] = ["old", "new"].map(|name| fs::read(self.path(name)).unwrap());
        let pairs = (0u64..).step_by(BLOCK).zip(old.chunks(BLOCK).zip(new.chunks(BLOCK)));
        pairs.filter(|(_, (old, new))| old != new).map(|(at, _)| at..at + BLOCK as u64).collect()
    }

    fn candidates(&self, changed: &[Range<u64>]) -> std::io::Result<Candidates> {
        let [old, new] = ["old", "new"].map(|name| File::open(self.path(name)).unwrap());
        candidates(&old, &new, changed)
    }

    /// The files of both, which stand in for their mounts.
    fn unpacked(&self) -> [File; 2] {
        ["old", "new"].map(|name| {
            fs::create_dir(self.path(&format!("{name}.d"))).unwrap();
            run("debugfs", &["-R", &format!("rdump / {name}.d"), name], self.0.path(), b"");
            File::open(self.path(&format!("{name}.d"))).unwrap()
        })
    }
}

fn paths(changes: &[Change]) -> Vec<&str> {
    changes.iter().map(|change| change.path.to_str().unwrap()).collect()
}

#[derive(Clone, Debug)]
enum Edit {
    Script(String),
    Overwrite(String),
}

fn edit() -> impl Strategy<Value = Edit> {
    (0..9, "/(d0|d1|d2|d0/deep)", "(f0|f1|f2|twin|extra)", "(d0|d1|d2)").prop_map(
        |(verb, directory, name, other)| {
            let file = format!("{directory}/{name}");
            Edit::Script(match verb {
                0 => format!("rm {file}"),
                1 => format!("rm {file}\ncd {directory}\nwrite seed/{other}/f1 {name}"),
                2 => format!("rm {file}\ncd {directory}\nsymlink {name} /{other}"),
                3 => format!("sif {file} size 2"),
                4 => format!("sif {file} mtime 5"),
                5 => format!("sif {directory} mode 040700"),
                6 => format!("mkdir {directory}/made\ncd {directory}/made\nwrite seed/{other}/f0 {name}"),
                7 => format!("ln /d0/deep /{other}/moved\nunlink /d0/deep"),
                _ => return Edit::Overwrite(file),
            })
        },
    )
}

/// What may be at a path, for a patch.
#[derive(Clone, Debug)]
enum Content {
    File(Vec<u8>, bool),
    Link(String),
    Directory(Vec<u8>),
}

fn tree() -> impl Strategy<Value = Vec<Option<Content>>> {
    let text = || "([ab]\n|[ab]\n|[ab]\n|c\r\n|d\r|-- \n){0,30}é?".prop_map(String::into_bytes);
    let content = prop_oneof![
        6 => (text(), any::<bool>()).prop_map(|(text, runs)| Content::File(text, runs)),
        1 => prop::collection::vec(any::<u8>(), 0..300).prop_map(|bytes| Content::File(bytes, false)),
        1 => "(/etc/passwd|\\.\\.|x)".prop_map(Content::Link),
        1 => text().prop_map(Content::Directory),
    ];
    prop::collection::vec(prop::option::weighted(0.8, content), NAMES.len())
}

const NAMES: [&[u8]; 5] = [b"plain", b"two words", b"quote\"\ttab\nline", b"caf\xc3\xa9", b"not-utf8-\xff"];

fn plant(root: &Path, contents: &[Option<Content>]) -> File {
    fs::create_dir_all(root.join("top/.git")).unwrap();
    fs::write(root.join("top/.git/index"), root.as_os_str().as_bytes()).unwrap();
    for (name, content) in NAMES.iter().zip(contents) {
        let path = root.join("top").join(std::ffi::OsStr::from_bytes(name));
        match content {
            Some(Content::File(bytes, runs)) => {
                fs::write(&path, bytes).unwrap();
                fs::set_permissions(&path, fs::Permissions::from_mode(if *runs { 0o755 } else { 0o644 }))
                    .unwrap();
            }
            Some(Content::Link(target)) => symlink(target, &path).unwrap(),
            Some(Content::Directory(bytes)) => {
                fs::create_dir(&path).and_then(|()| fs::write(path.join("passwd"), bytes)).unwrap();
            }
            None => {}
        }
    }
    File::open(root).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_candidates_miss_nothing(edits in prop::collection::vec(edit(), 1..6), top in "/(|d0|d0/deep/f1)") {
        let disks = Disks::new(0);
        for edit in &edits {
            match edit {
                Edit::Script(script) => drop(disks.edit(script)),
                Edit::Overwrite(path) => disks.overwrite(path, b'#'),
            }
        }
        let ([old, new], found) = (disks.unpacked(), disks.candidates(&disks.changed()).unwrap());
        let changes = |found| compare(Tree(&old), Tree(&new), Path::new(&top), found).unwrap();
        prop_assert_eq!(changes(Some(found)), changes(None));
    }

    #[test]
    fn git_applies_the_patch(before in tree(), after in tree()) {
        let (scratch, top) = (tempfile::tempdir().unwrap(), Path::new("/top"));
        let (old, new) = (plant(&scratch.path().join("old"), &before), plant(&scratch.path().join("new"), &after));
        let (old, new, mut patch) = (Tree(&old), Tree(&new), Vec::new());
        write_patch(old, new, top, &compare(old, new, top, None).unwrap(), &mut patch).unwrap();
        run("git", &["apply", "--allow-empty"], &scratch.path().join("old/top"), &patch);
        let left = compare(old, new, top, None).unwrap();
        prop_assert_eq!(paths(&left), ["/top/.git/index"], "{}", String::from_utf8_lossy(&patch));
    }
}

#[test]
fn no_damage_causes_a_panic_or_a_hang() {
    let disks = Disks::new(20);
    disks.edit("rm /d0/f0\nsif /d2/f2 size 1\nmkdir /d1/made");
    disks.overwrite("/many/f7", b'#');
    let changed = disks.changed();
    let damage = prop::collection::vec(
        (any::<bool>(), prop::sample::select(changed.clone()), 0..BLOCK as u64, any::<u8>()),
        1..40,
    );
    proptest!(ProptestConfig { cases: 1000, failure_persistence: None, ..ProptestConfig::default() }, |(damage in damage)| {
        let mut undo = Vec::new();
        for (is_old, block, at, byte) in damage {
            let disk = File::options().read(true).write(true).open(disks.path(if is_old { "old" } else { "new" })).unwrap();
            let (mut kept, at) = ([0], block.start + at);
            disk.read_exact_at(&mut kept, at).and_then(|()| disk.write_all_at(&[byte], at)).unwrap();
            undo.push((disk, kept, at));
        }
        let found = disks.candidates(&changed).unwrap_or_default();
        undo.iter().rev().for_each(|(disk, kept, at)| disk.write_all_at(kept, *at).unwrap());
        prop_assert!(found.keys().all(|path| path.is_absolute() && !path.iter().any(|part| part == "..")));
    });
}

#[test]
fn only_what_changed_is_a_candidate_even_if_it_was_written_past_the_file_system() {
    let disks = Disks::new(900);
    disks.edit("sif /many/f450 size 1\nrm /many/f3");
    disks.overwrite("/d2/f2", b'#');
    let (itself, everything) = (Depth::Itself, Depth::Everything);
    let expected = [
        ("/d0/twin", itself),
        ("/d2/f2", itself),
        ("/many", itself),
        ("/many/f3", everything),
        ("/many/f450", itself),
    ];
    let expected = Candidates::from(expected.map(|(path, depth)| (path.into(), depth)));
    assert_eq!(disks.candidates(&disks.changed()).unwrap(), expected);
    // After a compaction, far more is said to have changed than has.
    assert_eq!(disks.candidates(&[0..6 << 20, 6 << 20..12 << 20]).unwrap(), expected);

    disks.edit("feature inline_data");
    assert!(disks.candidates(&disks.changed()).is_err());
}

#[test]
fn a_link_in_a_directorys_place_is_not_followed() {
    let scratch = tempfile::tempdir().unwrap();
    let old = plant(&scratch.path().join("old"), &[Some(Content::Directory(b"text".into()))]);
    let new = plant(&scratch.path().join("new"), &[Some(Content::Link("/etc".into()))]);
    let changes = |old, top: &str| compare(Tree(old), Tree(&new), Path::new(top), None);
    let [link, file] = &changes(&old, "/top/plain").unwrap()[..] else { panic!("two changes") };
    assert_eq!((&link.new.as_ref().unwrap().kind, &file.new), (&Kind::Link("/etc".into()), &None));
    assert!(matches!(changes(&new, "/top/plain"), Err(Error::Link(_))));
    assert!(matches!(changes(&new, "/top/plain/passwd"), Err(Error::Missing(_))));
}
