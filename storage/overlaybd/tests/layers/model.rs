//! Random histories of a family of disks, against plain byte vectors.

use aenv_overlaybd::zfile::{self, Algorithm, Options};
use aenv_overlaybd::{Layer, SECTOR, Source, Stack, WritableDisk};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::{contents, file_of, pattern, scratch};

const SECTORS: u64 = 203;
const SIZE: u64 = SECTORS * SECTOR;

#[derive(Clone, Debug)]
enum Step {
    Write(u64, u64),
    Zero(u64, u64),
    Read(u64, u64),
    Snapshot,
    Fork,
    Compact(Index, Index),
    Reopen(Option<Options>),
}

fn range(units: u64, unit: u64) -> impl Strategy<Value = (u64, u64)> {
    (0..units, 0..units / 4).prop_map(move |(at, len)| (at * unit, len.min(units - at) * unit))
}

fn step() -> impl Strategy<Value = Step> {
    let algorithm = prop_oneof![Just(Algorithm::Lz4), Just(Algorithm::Zstd)];
    let options = (algorithm, 9..=16, any::<bool>()).prop_map(|(algorithm, shift, checksums)| Options {
        algorithm,
        block_size: 1u32 << shift,
        checksums,
    });
    prop_oneof![
        8 => range(SECTORS, SECTOR).prop_map(|(at, len)| Step::Write(at, len)),
        3 => range(SECTORS, SECTOR).prop_map(|(at, len)| Step::Zero(at, len)),
        2 => range(SIZE, 1).prop_map(|(at, len)| Step::Read(at, len)),
        3 => Just(Step::Snapshot),
        1 => Just(Step::Fork),
        2 => any::<(Index, Index)>().prop_map(|(a, b)| Step::Compact(a, b)),
        1 => proptest::option::of(options).prop_map(Step::Reopen),
    ]
}

fn reopen(layer: &Layer, compression: Option<Options>) -> Layer {
    let Some(options) = compression else {
        return Layer::open_plain(file_of(&contents(layer.lsmt()))).unwrap();
    };
    let file = scratch();
    zfile::compress(layer.lsmt(), &file, options).unwrap();
    let reopened = Layer::open(file).unwrap();
    assert_eq!(reopened.wrapping().zfile, compression);
    reopened
}

proptest! {
    #[test]
    fn disks_agree_with_the_model(steps in prop::collection::vec((any::<Index>(), step()), 1..80)) {
        let new_disk = |lowers| WritableDisk::new(SIZE, lowers, scratch()).unwrap();
        let mut disks = vec![(new_disk(Vec::new()), vec![0u8; SIZE as usize])];
        let mut snapshots = Vec::new();
        for (seed, (which, step)) in (1..).zip(steps) {
            let which = which.index(disks.len());
            let (disk, model) = &mut disks[which];
            match step {
                Step::Write(at, len) => {
                    let data = pattern(seed, len);
                    disk.write(&data, at).unwrap();
                    model[at as usize..][..len as usize].copy_from_slice(&data);
                }
                Step::Zero(at, len) => {
                    disk.zero(at, len).unwrap();
                    model[at as usize..][..len as usize].fill(0);
                }
                Step::Read(at, len) => {
                    let mut part = vec![0xEE; len as usize];
                    disk.read_into(&mut part, at).unwrap();
                    prop_assert!(part == model[at as usize..][..len as usize]);
                }
                Step::Snapshot => {
                    disk.seal(scratch()).unwrap();
                    snapshots.push((Stack::new(disk.lowers().to_vec()).unwrap(), model.clone()));
                }
                Step::Fork => {
                    disk.seal(scratch()).unwrap();
                    let child = (new_disk(disk.lowers().to_vec()), model.clone());
                    disks.push(child);
                }
                Step::Compact(..) if disk.lowers().is_empty() => {}
                Step::Compact(a, b) => {
                    let mut lowers = disk.lowers().to_vec();
                    let (a, b) = (a.index(lowers.len()), b.index(lowers.len()));
                    let (merged, file) = (a.min(b)..=a.max(b), scratch());
                    Stack::new(lowers[merged.clone()].to_vec()).unwrap().compact(&file).unwrap();
                    lowers.splice(merged, [Layer::open_plain(file).unwrap()]);
                    disk.replace_lowers(lowers);
                }
                Step::Reopen(compression) => {
                    disk.seal(scratch()).unwrap();
                    *disk = new_disk(disk.lowers().iter().map(|layer| reopen(layer, compression)).collect());
                }
            }
            let (disk, model) = &disks[which];
            prop_assert!(contents(disk) == *model);
        }
        for (disk, model) in &disks {
            prop_assert!(contents(disk) == *model);
        }
        for (stack, model) in &snapshots {
            prop_assert!(contents(stack) == *model);
            let mut part = vec![0xEE; 30_001];
            stack.read_into(&mut part, 12_345).unwrap();
            prop_assert!(part == model[12_345..][..30_001]);
        }
    }
}
