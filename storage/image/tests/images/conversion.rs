use std::collections::BTreeMap;
use std::io::{self, Read};

use proptest::prelude::*;

use super::*;

/// All that debugfs says of each file, but for what differs between any two file systems.
fn describe(workspace: &Workspace, disk: &str) -> BTreeMap<String, Vec<String>> {
    let is_umocis = disk == "theirs";
    let ask = |verb: &str, inodes: &[String]| {
        let script: String = inodes.iter().map(|inode| format!("{verb} <{inode}>\n")).collect();
        fs::write(workspace.path("script"), script).unwrap();
        let printed: String =
            workspace.run(&format!("debugfs -f script {disk}")).into_iter().map(char::from).collect();
        let echo = format!("debugfs: {verb} <");
        let answers = printed.split(&echo).skip(1);
        answers.map(|answer| answer.split_once('\n').unwrap().1.to_owned()).collect::<Vec<_>>()
    };
    let (mut files, mut level) = (BTreeMap::new(), vec![(String::new(), "2".to_owned())]);
    while !level.is_empty() {
        let (paths, inodes): (Vec<_>, Vec<_>) = std::mem::take(&mut level).into_iter().unzip();
        for (parent, listing) in paths.iter().zip(ask("ls -p", &inodes)) {
            for fields in listing.split('/').collect::<Vec<_>>().chunks_exact(7) {
                let (inode, mode, path) =
                    (fields[1].to_owned(), fields[2], format!("{parent}/{}", fields[5]));
                if inode != "0" && ![".", "..", "lost+found"].contains(&fields[5]) {
                    level.extend(mode.starts_with("04").then(|| (path.clone(), inode.clone())));
                    files.insert(path, (inode, fields[2..5].join(" ") + " " + fields[6]));
                }
            }
        }
    }
    let inodes: Vec<_> = files.values().map(|(inode, _)| inode.clone()).collect();
    let (mut described, mut first_names) = (BTreeMap::new(), BTreeMap::new());
    for (((path, (inode, listed)), stat), contents) in
        files.iter().zip(ask("stat", &inodes)).zip(ask("cat", &inodes))
    {
        let mut facts = vec![listed.clone(), first_names.entry(inode).or_insert(path).to_string()];
        let has_contents =
            listed.starts_with("10") || (listed.starts_with("12") && !stat.contains("Fast link"));
        if has_contents {
            facts.push(aenv_image::Hasher::default().add(contents).hex());
        }
        for line in stat.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["Links:", count, ..] => facts.push(format!("{count} links")),
                // A directory that no entry names has the time of the unpacking.
                ["mtime:", ..] if listed.starts_with("040755") => {}
                // So has, in umoci, one that a whiteout further up has emptied. The archive's time is the right one.
                ["mtime:", ..] if is_umocis && listed.starts_with("04") => facts.push(format!("{MTIME:#x}")),
                ["mtime:", time, ..] => facts.push(time[..10].into()),
                _ if ["major/minor", "Fast link", ") = "].iter().any(|mark| line.contains(mark)) => {
                    facts.push(line.into())
                }
                _ => {}
            }
        }
        facts.sort();
        described.insert(path.clone(), facts);
    }
    described
}

/// The files of our disk, once they are shown to be umoci's; nothing if umoci refuses the image.
fn compare(layers: &[Tar]) -> Option<BTreeMap<String, Vec<String>>> {
    let workspace = Workspace::with(layers);
    let ours = convert(&workspace.open("oci:layout").unwrap(), DiskSize::Exactly(GIB));
    if let Ok(layers) = &ours {
        check_disk(layers, &workspace.path("ours"));
    }
    try_run(workspace.0.path(), "umoci raw unpack --image layout:app tree").ok()?;
    workspace.run("mke2fs -q -t ext4 -b 4096 -d tree theirs 64M");
    ours.unwrap();
    let (ours, theirs) = (describe(&workspace, "ours"), describe(&workspace, "theirs"));
    for path in ours.keys().chain(theirs.keys()) {
        assert_eq!(ours.get(path), theirs.get(path), "{path}");
    }
    Some(ours)
}

#[test]
fn every_kind_of_entry_is_as_umoci_unpacks_it() {
    // cap_dac_override and cap_fowner, which make a line feed.
    let capability = [0x0200_0001u32, 0x0A, 0, 0, 0].map(u32::to_le_bytes);
    let acl =
        [2, 0x7_0001, !0, 0x4_0002, 1234, 0x5_0004, !0, 0x5_0010, !0, 0x1_0020, !0u32].map(u32::to_le_bytes);
    let xattrs = [
        ("SCHILY.xattr.security.capability", capability.as_flattened()),
        ("SCHILY.xattr.system.posix_acl_access", acl.as_flattened()),
        ("SCHILY.xattr.user.n\u{f6}te", b"kept"),
        ("uid", b"3000000"),
        ("mtime", b"1234567890.5"),
    ];
    let long = ["d".repeat(255), "e".repeat(200), "f".repeat(255)].join("/");
    let mut base = (Tar::default().dir("./").dir("usr").dir("usr/lib").symlink("lib", "usr/lib"))
        .entry(EntryType::Regular, b"usr/ping", b"ping", &xattrs)
        .entry(EntryType::Directory, b"marked", b"", &xattrs[2..])
        .entry(EntryType::Regular, b"before-1970", b"", &[("mtime", b"-1.25")])
        .entry(EntryType::Regular, b"after-2038", b"", &[("mtime", b"2200000000")])
        .entry(EntryType::Char, b"dev/null", b"", &[])
        .entry(EntryType::Block, b"dev/disk", b"", &[])
        .entry(EntryType::Fifo, b"dev/pipe", b"", &[])
        .file("large", [noise(300_000), vec![0; 1 << 20], noise(4097)].concat())
        .file(b"caf\xe9\n\xff", "not UTF-8")
        .file(&long, "long")
        .symlink("far", &long)
        .file("empty", "")
        .file("one", "linked")
        .link("two", "one")
        .link("three", "/one");
    for path in ["gone/deep/file", "opaque/old", "opaque/kept/old", "was-dir/file", "was-file", "reborn/old"]
    {
        base = base.file(path, path);
    }
    base = (0..600).fold(base, |tar, number| tar.file(format!("many/file-{number}-\u{e4}"), ""));
    let changes =
        (Tar::default().file(".wh.gone", "").file(".wh.never-there", "").file("many/.wh.file-7-\u{e4}", ""))
            .dir("opaque")
            .file("opaque/kept/new", "before the marker")
            .file("opaque/.wh..wh..opq", "")
            .file("opaque/new", "after it")
            .file(".wh.reborn", "")
            .file("reborn/new", "")
            .file("was-dir", "now a file")
            .dir("was-file")
            .dir("marked")
            .file("lib/through-a-link", "")
            .file("one", "no longer linked")
            .link("four", "two")
            .file("../../outside", "")
            .symlink("up", "../../..")
            .file("up/also-inside", "")
            .symlink("absolute", &format!("/{}/../usr", "d".repeat(255)))
            .file("absolute/inside-too", "");
    let files = compare(&[base, changes, Tar::default()]).unwrap();
    for path in ["/outside", "/also-inside", "/usr/inside-too", "/usr/lib/through-a-link", "/opaque/kept/new"]
    {
        assert!(files.contains_key(path), "{path}");
    }
    assert!(!files.contains_key("/opaque/kept/old") && !files.contains_key("/gone"));
    assert!(files["/usr/ping"].iter().any(|fact| fact.contains("security.capability")));
}

#[test]
fn a_directory_that_a_whiteout_empties_keeps_the_time_of_its_entry() {
    let base = Tar::default().dir("a").dir("a/b").file("a/b/old", "");
    let files = compare(&[base, Tar::default().dir("a").dir("a/b").file("a/.wh..wh..opq", "")]).unwrap();
    assert_eq!(Vec::from_iter(files.keys()), ["/a", "/a/b"]);
    assert!(files["/a/b"].contains(&format!("{MTIME:#x}")));
}

fn any_layer() -> impl Strategy<Value = Tar> {
    prop::collection::vec((0..7, "[ab](/[ab]){0,2}", "/?[ab](/[ab])?", 0..9000usize), 1..7).prop_map(
        |entries| {
            entries.into_iter().fold(Tar::default(), |tar, (kind, path, other, len)| {
                let (parent, name) = path.split_at(path.len() - 1);
                // Parents are listed, as in a real layer.
                let tar = parent.match_indices('/').fold(tar, |tar, (at, _)| tar.dir(&parent[..at]));
                match kind {
                    0 | 1 => tar.file(path, noise(len)),
                    2 => tar.dir(&path),
                    3 => tar.symlink(&path, &other),
                    4 => tar.file(format!("{parent}c"), "linked").link(&path, &format!("{parent}c")),
                    5 => tar.file(format!("{parent}.wh.{name}"), ""),
                    _ => tar.dir(&path).file(format!("{path}/.wh..wh..opq"), ""),
                }
            })
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 10, max_shrink_iters: 0, failure_persistence: None, ..Default::default() })]
    #[test]
    fn random_layers_are_as_umoci_unpacks_them(layers in prop::collection::vec(any_layer(), 1..4)) {
        prop_assume!(compare(&layers).is_some());
    }
}

fn apply_all(archives: Vec<Box<dyn Read>>, size: DiskSize) -> aenv_image::Result<Vec<Layer>> {
    let mut layers = Vec::new();
    for archive in archives {
        add_layer(&mut layers, |below, out| aenv_image::apply_layer(below, archive, out, 2 * GIB))?;
    }
    add_layer(&mut layers, |below, out| aenv_image::finish_disk(below, size, out))?;
    Ok(layers)
}

fn stream(tar: &Tar) -> Box<dyn Read> {
    Box::new(io::Cursor::new(tar.0.clone()))
}

fn announcing(size: u64) -> Tar {
    Tar::default().entry(EntryType::Regular, b"huge", b"", &[("size", size.to_string().as_bytes())])
}

#[test]
fn huge_files_and_directories_can_be_made_and_removed() {
    let disk = tempfile::NamedTempFile::new().unwrap();
    let wide = (0..12_000).fold(Tar::default(), |tar, number| tar.dir(&format!("wide/{number:0250}")));
    let huge = || Box::new(stream(&announcing(700 << 20)).chain(io::repeat(0).take(700 << 20)));
    check_disk(&apply_all(vec![stream(&wide), huge()], DiskSize::Spare(0)).unwrap(), disk.path());
    let removal = Tar::default().file(".wh..wh..opq", "");
    check_disk(
        &apply_all(vec![stream(&wide), huge(), stream(&removal)], DiskSize::Spare(GIB)).unwrap(),
        disk.path(),
    );
}

#[test]
fn a_file_of_any_date_leaves_the_disk_sound() {
    let disk = tempfile::NamedTempFile::new().unwrap();
    // Each side of every point at which an inode's time changes its sign or its epoch.
    let times = (-3..9).flat_map(|step: i64| [(step << 31) - 1, step << 31]).chain([i64::MIN, i64::MAX]);
    let dated = times.map(|time| time.to_string()).fold(Tar::default(), |tar, time| {
        tar.entry(EntryType::Regular, time.as_bytes(), b"", &[("mtime", time.as_bytes())])
    });
    check_disk(&apply_all(vec![stream(&dated)], DiskSize::Exactly(16 << 20)).unwrap(), disk.path());
}

#[test]
fn a_disk_of_any_size_is_sound_and_costs_little() {
    let disk = tempfile::NamedTempFile::new().unwrap();
    for mib in [16, 127, 128, 129, 131, 3 * 128 + 2, 16 << 10, 256 << 10] {
        let mut layers = Vec::new();
        add_layer(&mut layers, |_, out| aenv_image::empty_disk(mib << 20, out)).unwrap();
        check_disk(&layers, disk.path());
        assert_eq!(layers[0].index().virtual_size(), mib << 20);
        assert!(layers[0].index().data_bytes() < 400 << 10);
    }
}

#[test]
fn a_task_costs_its_own_files_and_not_its_base() {
    let base =
        (0..3000).fold(Tar::default(), |tar, number| tar.file(format!("usr/{}/{number}", number % 100), "x"));
    let on_base = |task: &str, size| {
        let own = Tar::default().file("usr/7/task", task).file("usr/8/.wh.8", "");
        bytes_of(&apply_all(vec![stream(&base), stream(&own)], DiskSize::Exactly(size)).unwrap())
    };
    let (first, second) = (on_base("one", GIB), on_base("two", 16 * GIB));
    assert!(first[0] == second[0]);
    assert!((second[1].len() + second[2].len()) * 25 < second[0].len());
}

#[test]
fn a_bad_layer_is_refused_by_the_entry_at_fault() {
    let tar = Tar::default;
    let padding = vec![b'x'; 2 << 20];
    let unknown_tag = &[2, 0, 0, 0, 3, 0, 7, 0, 0, 0, 0, 0];
    for (layer, expected) in [
        (tar().link("a", "../../etc/shadow"), "/a: it links to /../../etc/shadow, which is missing"),
        (tar().dir("a").link("b", "a"), "/b: it is a hard link to a directory"),
        (tar().symlink("a", "a").file("a/b", ""), "/a/b: its path has too many symbolic links"),
        (tar().file("a", "").file("a/b", ""), "/a/b: it is under what is not a directory"),
        (tar().file("n".repeat(256), ""), "longer than 255 bytes"),
        (tar().entry(EntryType::Regular, b"a", b"", &[("comment", &padding)]), "an extension of"),
        (
            tar().entry(EntryType::Regular, b"a", b"", &[("SCHILY.xattr.user.a", &padding[..5000])]),
            "more than 4 KiB",
        ),
        (
            tar().entry(
                EntryType::Regular,
                b"a",
                b"",
                &[("SCHILY.xattr.system.posix_acl_access", unknown_tag)],
            ),
            "/a: its ACL is malformed",
        ),
        (tar().file("lost+found", "not to be dropped"), "/lost+found: on ext4 it has to be a directory"),
        (announcing(5000), "/huge: the archive is cut short"),
        (announcing(1 << 50), "/huge: the image needs more than 2048 MiB"),
        (announcing(u64::MAX), "absurd"),
        (Tar(noise(2000)), "not a tar archive"),
        (tar().file("a", noise(20 << 20)), "a disk of 16 MiB is too small"),
    ] {
        let error = apply_all(vec![stream(&layer)], DiskSize::Exactly(16 << 20)).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
