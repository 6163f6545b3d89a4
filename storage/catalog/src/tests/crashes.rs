//! Random histories in a process that is killed, checked against a model of what it had been told.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;

const STEPS: u8 = 12;

/// Says what it is about to do, and what has been acknowledged. The value 0 stands for no record.
async fn work(dir: &Path, location: &str, seed: u8) {
    let (rig, mut random) =
        (Rig::open(dir.join("node"), location).await, TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]));
    for step in 1..=STEPS {
        // The first steps are fixed, so that every history stores, replaces, removes and collects.
        let choice =
            [0b1000, 0b1000, 0b1110].get(usize::from(step) - 1).copied().unwrap_or_else(|| random.next_u32());
        let id = format!("id{}", choice & 1);
        let value = match (choice >> 1 & 3, rig.value(&id).await) {
            (3, _) => 0,
            (2, Some(same)) => same,
            _ => step,
        };
        println!("\n@ {id} trying {value}");
        match value {
            0 => rig.catalog.paused.remove(&id).await.unwrap(),
            new if new == step => rig.add(&id, new).await,
            same => rig.catalog.paused.update(&id, &same).await.unwrap(),
        }
        println!("@ {id} local {value}");
        if choice & 8 > 0 {
            rig.catalog.wait_all_stored().await.unwrap();
            println!("@ {id} stored {value}");
            rig.collect().await;
        }
    }
}

/// Says whether the worker was killed before the end of its history.
async fn kill_and_examine(dir: &Path, location: &str, seed: u8, armed: (&str, &str)) -> bool {
    let mut worker = worker("killed_at_any_step", dir, Some(armed));
    let mut worker = worker.env("AENV_TEST_WORKER", format!("{seed} {location}")).spawn().unwrap();
    // What each ID may hold on its node, and in the repository.
    let mut allowed = BTreeMap::<String, [Vec<u8>; 2]>::new();
    let said = BufReader::new(worker.stdout.take().unwrap()).lines().map(Result::unwrap);
    for line in said.filter(|line| line.starts_with('@')) {
        let [_, id, state, value] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let ([local, stored], value) =
            (allowed.entry(id.into()).or_insert([vec![0], vec![0]]), value.parse().unwrap());
        match state {
            "trying" => [local, stored].into_iter().for_each(|values| values.push(value)),
            "local" => *local = vec![value],
            _ => *stored = vec![value],
        }
    }
    let code = worker.wait().unwrap().code();
    assert!(matches!(code, None | Some(0)), "the worker failed at {armed:?}");

    let (whole, stranger) = (repository(location), Rig::open(dir.join("stranger"), location).await);
    assert!(blocking(move || whole.check()).await.unwrap().damage.is_empty(), "{armed:?}");
    for (id, [_, stored]) in &allowed {
        assert!(stored.contains(&stranger.value(id).await.unwrap_or(0)), "{id} at {armed:?}");
    }
    let (node, later) =
        (Rig::open(dir.join("node"), location).await, Rig::open(dir.join("later"), location).await);
    node.catalog.wait_all_stored().await.unwrap();
    node.collect().await;
    for (id, [local, _]) in &allowed {
        let value = node.value(id).await;
        assert!(local.contains(&value.unwrap_or(0)) && later.value(id).await == value, "{id} at {armed:?}");
    }
    let files = fs::read_dir(dir.join("node/catalog/paused")).unwrap().map(|file| file.unwrap().path());
    assert!(files.into_iter().all(|file| file.extension().is_none_or(|end| end == "record")), "{armed:?}");
    code.is_none()
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_acknowledged_is_lost_by_a_process_killed_at_any_step() {
    if let (Some(dir), Ok(settings)) = (worker_dir(), std::env::var("AENV_TEST_WORKER")) {
        let (seed, location) = settings.split_once(' ').unwrap();
        return work(&dir, location, seed.parse().unwrap()).await;
    }
    let points = "catalog.write upload.begun upload.packed upload.held upload.sent upload.noted upload.labelled \
        upload.published withdraw.begun withdraw.deleted collect.chosen collect.announced collect.confirmed \
        collect.deleted";
    let (dir, server) = (tempfile::tempdir().unwrap(), blocking(Server::start).await.unwrap());
    for point in points.split(' ') {
        let dir = dir.path().join(point);
        let locations = [dir.join("repository").display().to_string(), server.url("127.0.0.1", point)];
        for (name, location) in ["directory", "s3"].into_iter().zip(locations) {
            assert!(
                kill_and_examine(&dir.join(name), &location, 0, (point, "kill")).await,
                "{point} was not reached"
            );
        }
    }
    let location = dir.path().join("drafted");
    assert!(kill_and_examine(dir.path(), location.to_str().unwrap(), 0, ("directory.drafted", "kill")).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_acknowledged_is_lost_at_any_write_of_a_random_history() {
    for seed in 1..=2 {
        for writes in 0.. {
            let (dir, action) = (tempfile::tempdir().unwrap(), format!("kill {writes}"));
            let location = dir.path().join("repository").display().to_string();
            if !kill_and_examine(dir.path(), &location, seed, ("catalog.write", &action)).await {
                assert!(writes > 2 * usize::from(STEPS), "only {writes} writes");
                break;
            }
        }
    }
}
