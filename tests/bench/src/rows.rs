//! The benchmark's rows: what each measures, what it is compared with, and its target.

use anyhow::{Result, ensure};

use crate::growth::work;
use crate::row::Setup;
use crate::row::{Against, Row, Target};
use crate::scenario::ClusterRow;
use crate::scenario::EgressRow;
use crate::scenario::Growth;
use crate::scenario::ImageRow;
use crate::scenario::{ApiRow, Children, DensityRow, Dirty, SIXTEEN, Scenario, Stage, Transfer};

const fn versus(name: &'static str, scenario: Scenario, target: Target, samples: u32) -> Row {
    Row { name, scenario, setup: Setup::Usual, against: Against::Firecracker, target, samples, templates: 1 }
}

const fn growth(
    name: &'static str,
    scenario: Scenario,
    label: &'static str,
    from: Scenario,
    samples: u32,
) -> Row {
    Row { against: Against::Baseline(label, from), ..versus(name, scenario, RatioAtMost(1.5), samples) }
}

const fn alone(name: &'static str, scenario: Scenario, target: Target) -> Row {
    Row { against: Against::Nothing, ..versus(name, scenario, target, 1) }
}

/// The disk of modules may cost a guest that loads none no more than the noise of a measurement.
const fn of_modules(name: &'static str, scenario: Scenario, samples: u32) -> Row {
    let row = growth(name, scenario, "no disk of modules", scenario, samples);
    Row { setup: Setup::WithModules, target: RatioAtMost(1.05), ..row }
}

const fn of_images(name: &'static str, row: ImageRow, other: &'static str, ratio: f64, samples: u32) -> Row {
    Row {
        target: RatioAtMost(ratio),
        ..growth(name, Scenario::Image(row), other, Scenario::Image(row), samples)
    }
}

const fn after_work(name: &'static str, row: DensityRow, other: &'static str, ratio: f64) -> Row {
    Row {
        target: RatioAtMost(ratio),
        ..growth(name, Scenario::AfterWork(row), other, Scenario::AfterWork(row), 1)
    }
}

const fn of_cluster(name: &'static str, row: ClusterRow, other: &'static str, target: Target) -> Row {
    Row { target, ..growth(name, Scenario::Cluster(row), other, Scenario::Cluster(row), 1) }
}

/// Ten times the work may cost half as much again for each piece, as sorting does.
const fn tenfold(name: &'static str, kind: Growth) -> Row {
    let scenario = Scenario::Growth(kind);
    Row { target: RatioAtMost(15.0), ..growth(name, scenario, "a tenth of the size", scenario, 9) }
}

const fn of_api(name: &'static str, row: ApiRow, target: Target) -> Row {
    let against = if matches!(target, RatioAtMost(_)) { Against::Firecracker } else { Against::Nothing };
    Row { against, ..versus(name, Scenario::Api(row), target, 30) }
}

const fn of_egress(name: &'static str, row: EgressRow, other: &'static str, target: Target) -> Row {
    let scenario = Scenario::Api(ApiRow::Egress(row));
    Row { target, ..growth(name, scenario, other, scenario, 9) }
}

const fn of_device(name: &'static str, transfer: Transfer) -> Row {
    Row { setup: Setup::WithDevices, ..versus(name, Scenario::Drive(transfer), RatioAtMost(1.0), 20) }
}

const fn fork(children: Children, mib: u64, stride: u64) -> Scenario {
    Scenario::Fork(Dirty { mib, stride }, children)
}

const fn start(memory_mib: u64, earlier_captures: u64) -> Scenario {
    Scenario::Start { memory_mib, earlier_captures, is_warm: true }
}

const fn after_captures(name: &'static str, count: u64) -> Row {
    Row {
        target: RatioAtMost(1.25),
        ..growth(name, start(2048, count), "no earlier capture", start(2048, 0), 100)
    }
}

const fn capture(mib: u64, stride: u64, stage: Stage) -> Scenario {
    Scenario::Capture { memory_mib: 2048, earlier_captures: 0, dirty: Dirty { mib, stride }, stage }
}

const fn small_freeze(memory_mib: u64, earlier_captures: u64) -> Scenario {
    Scenario::Capture {
        memory_mib,
        earlier_captures,
        dirty: Dirty { mib: 16, stride: 1 },
        stage: Stage::Freeze,
    }
}

use Target::{AtLeast, AtMost, RatioAtMost, Reported};

const LATE_CHECKPOINT: Scenario = Scenario::Api(ApiRow::LateCheckpoint);
const COLD_START: Scenario = Scenario::Start { memory_mib: 2048, earlier_captures: 0, is_warm: false };

pub const ROWS: &[Row] = &[
    versus("start-warm", start(2048, 0), RatioAtMost(0.1), 100),
    Row { setup: Setup::FirstStart, ..versus("start-first", start(2048, 0), Reported, 100) },
    versus("rewind-1m", Scenario::Rewind { reads_again: false }, RatioAtMost(0.1), 50),
    versus("rewind-reuse-32m", Scenario::Rewind { reads_again: true }, RatioAtMost(0.25), 15),
    of_api("checkpoint-1m", ApiRow::Checkpoint, RatioAtMost(0.5)),
    growth("checkpoint-after-1000", LATE_CHECKPOINT, "steps 101 to 200", LATE_CHECKPOINT, 1),
    of_api("api-create", ApiRow::Create, RatioAtMost(0.5)),
    of_api("api-rewind", ApiRow::Rewind, RatioAtMost(0.25)),
    of_api("api-creates", ApiRow::Creates, Reported),
    of_api("api-pause", ApiRow::Pause, Reported),
    of_api("api-resume", ApiRow::Resume, Reported),
    of_api("api-snapshot", ApiRow::Snapshot, Reported),
    growth(
        "node-2000",
        Scenario::Api(ApiRow::Thousands),
        "the first hundred",
        Scenario::Api(ApiRow::Thousands),
        1,
    ),
    alone("cpu-overcommit", Scenario::Api(ApiRow::Overcommit), AtLeast(30.0)),
    // A time of 1.25 is a throughput of 0.8.
    of_egress("egress-cached", EgressRow::Cached { scheme: "https" }, "nginx", RatioAtMost(1.25)),
    of_egress("egress-cached-plain", EgressRow::Cached { scheme: "http" }, "nginx", RatioAtMost(1.25)),
    of_egress("egress-rule", EgressRow::Rule { is_kept_alive: true }, "a request without", AtMost(1.0)),
    of_egress("egress-rule-connect", EgressRow::Rule { is_kept_alive: false }, "a request without", Reported),
    of_egress("egress-streams", EgressRow::Streams, "30 s earlier", RatioAtMost(1.1)),
    of_device("device-disk-read", Transfer::DiskRead { is_random: false }),
    of_device("device-disk-write", Transfer::DiskWrite { is_random: false }),
    of_device("device-net-send", Transfer::Send),
    of_device("device-net-receive", Transfer::Receive),
    Row { setup: Setup::Unjailed, ..versus("start-cold", COLD_START, RatioAtMost(1.0), 100) },
    versus("freeze-16m", capture(16, 1, Stage::Freeze), RatioAtMost(0.5), 30),
    versus("freeze-256m", capture(256, 1, Stage::Freeze), RatioAtMost(0.1), 7),
    versus("freeze-1g", capture(1024, 1, Stage::Freeze), RatioAtMost(0.06), 3),
    versus("capture-256m", capture(256, 1, Stage::Complete), RatioAtMost(0.8), 7),
    versus("fork16-256m", fork(SIXTEEN, 256, 1), RatioAtMost(0.6), 7),
    versus("fork16-1g", fork(SIXTEEN, 1024, 1), RatioAtMost(0.35), 3),
    versus("fork100-16m", fork(Children { count: 100, samples: 1 }, 16, 1), RatioAtMost(0.25), 5),
    versus("start-touch-32m", Scenario::StartAndTouch, RatioAtMost(0.6), 15),
    versus("fork16-1g-waiting", Scenario::ForkAfterCopy(Dirty { mib: 1024, stride: 1 }), Reported, 3),
    versus("rewrite-256m", capture(256, 1, Stage::Rewrite), RatioAtMost(1.0), 5),
    versus("freeze-256m-scattered", capture(256, 2, Stage::Freeze), Reported, 5),
    versus("capture-256m-scattered", capture(256, 2, Stage::Complete), Reported, 5),
    versus("fork16-256m-scattered", fork(SIXTEEN, 256, 2), RatioAtMost(0.6), 5),
    after_captures("start-warm-after-100", 100),
    after_captures("start-warm-after-1000", 1000),
    Row { setup: Setup::FirstStart, target: Reported, ..after_captures("start-first-after-1000", 1000) },
    growth("start-warm-large", start(2560, 0), "a 256 MiB guest", start(256, 0), 100),
    growth("freeze-16m-after-100", small_freeze(2048, 100), "no earlier capture", small_freeze(2048, 0), 9),
    growth("freeze-16m-large", small_freeze(2560, 0), "a 256 MiB guest", small_freeze(256, 0), 30),
    of_modules("modules-start-warm", start(2048, 0), 300),
    versus("linux-start-python", Scenario::StartPython, RatioAtMost(0.7), 9),
    versus("linux-boot", Scenario::Boot, RatioAtMost(1.0), 3),
    versus("disk-seq-read", Scenario::Transfer(Transfer::DiskRead { is_random: false }), RatioAtMost(1.0), 7),
    versus(
        "disk-seq-write",
        Scenario::Transfer(Transfer::DiskWrite { is_random: false }),
        RatioAtMost(1.0),
        7,
    ),
    versus("disk-rand-read", Scenario::Transfer(Transfer::DiskRead { is_random: true }), RatioAtMost(1.0), 7),
    versus(
        "disk-rand-write",
        Scenario::Transfer(Transfer::DiskWrite { is_random: true }),
        RatioAtMost(1.0),
        7,
    ),
    versus("net-send", Scenario::Transfer(Transfer::Send), RatioAtMost(1.0), 7),
    versus("net-receive", Scenario::Transfer(Transfer::Receive), RatioAtMost(1.0), 7),
    Row {
        setup: Setup::Ublk,
        against: Against::Baseline("mapped directly", Scenario::StartPython),
        ..versus("memory-ublk", Scenario::StartPython, Reported, 9)
    },
    growth(
        "freeze-disk-1g",
        Scenario::FreezeDisk { mib: 1024 },
        "1 MiB written",
        Scenario::FreezeDisk { mib: 1 },
        3,
    ),
    alone("density", Scenario::Density, AtMost(5.0)),
    // Two templates of Linux that were made alike can differ by a fifth.
    Row { templates: 5, ..of_modules("modules-start-python", Scenario::StartPython, 4) },
    of_modules("modules-density", Scenario::Density, 1),
    alone("density-wakeups", Scenario::IdleWakeups, AtMost(0.0)),
    versus("density-diverged", Scenario::AfterWork(DensityRow::Diverged), AtMost(34.0), 1),
    after_work("density-wake", DensityRow::Wake, "never reclaimed", 1.3),
    after_work("shared-files", DensityRow::SharedFiles, "one fork", 1.2),
    alone("reclaim", Scenario::Reclaim, AtLeast(90.0)),
    alone("resume-empty-disk", Scenario::ResumeOnEmptyDisk, AtMost(10.0)),
    Row {
        target: Reported,
        ..growth("checkpoints-100", Scenario::ShortCommands, "no checkpoints", Scenario::ShortCommands, 2)
    },
    Row {
        target: RatioAtMost(2.0),
        ..growth("diff-100k", Scenario::Diff, "10,000 files", Scenario::Diff, 7)
    },
    of_images("image-convert", ImageRow::ConversionTime, "umoci and mke2fs", 1.0, 3),
    of_images("image-convert-memory", ImageRow::ConversionMemory, "a file of 16 MiB", 1.5, 1),
    of_images("template-lookup", ImageRow::Lookup, "1,000 templates", 2.0, 500),
    of_images("catalog-change", ImageRow::CatalogChange, "10,000 records", 1.5, 200),
    alone("image-remote-fetched", Scenario::Image(ImageRow::FetchedShare), AtMost(10.0)),
    alone("image-cache-bound", Scenario::Image(ImageRow::CacheShare), AtMost(100.0)),
    of_cluster("cluster-placements", ClusterRow::Placements, "a tenth of the size", Reported),
    of_cluster("cluster-routing", ClusterRow::Routing, "a tenth of the size", Reported),
    of_cluster("cluster-listing", ClusterRow::Listing, "a tenth of the size", Reported),
    of_cluster("cluster-gateway-memory", ClusterRow::Memory, "a tenth of the size", Reported),
    of_cluster("cluster-gateway-idle", ClusterRow::IdleLoad, "a tenth of the size", Reported),
    of_cluster("cluster-etcd-plain", ClusterRow::PlainWrites, "a tenth of the size", Reported),
    of_cluster("cluster-etcd-stored", ClusterRow::StoredWrites, "a tenth of the size", Reported),
    of_cluster("cluster-stored-cycles", ClusterRow::StoredCycles, "a tenth of the size", Reported),
    of_cluster("peers-repository-reads", ClusterRow::RepositoryReads, "2 nodes", RatioAtMost(1.1)),
    tenfold("growth-files", Growth { prepare: work::files, usual: 20_000 }),
    tenfold("growth-one-directory", Growth { prepare: work::one_directory, usual: 5_000 }),
    tenfold("growth-context", Growth { prepare: work::context, usual: 20_000 }),
    tenfold("growth-extents", Growth { prepare: work::extents, usual: 10_000 }),
    tenfold("growth-layers", Growth { prepare: work::layers, usual: 12 }),
    tenfold("growth-dockerfile", Growth { prepare: work::dockerfile, usual: 100 }),
    tenfold("growth-variables", Growth { prepare: work::variables, usual: 100 }),
    tenfold("growth-page", Growth { prepare: work::page, usual: 2_000 }),
    tenfold("growth-snapshots", Growth { prepare: work::snapshots, usual: 2_000 }),
];

pub fn help() -> String {
    format!("Rows: {}", ROWS.iter().map(|row| row.name).collect::<Vec<_>>().join(", "))
}

/// The rows that `patterns` name, in the table's order; all of them for no pattern.
pub fn select<'a>(rows: &'a [Row], patterns: &[String]) -> Result<Vec<&'a Row>> {
    let matches = |row: &Row, pattern: &str| match pattern.strip_suffix('*') {
        Some(start) => row.name.starts_with(start),
        None => row.name == pattern,
    };
    for pattern in patterns {
        ensure!(rows.iter().any(|row| matches(row, pattern)), "there is no row {pattern:?}. {}", help());
    }
    Ok(rows.iter().filter(|row| patterns.is_empty() || patterns.iter().any(|p| matches(row, p))).collect())
}
