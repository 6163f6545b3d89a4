//! One suite for both back ends, and what only S3 can do wrong.
#![allow(clippy::unwrap_used)]

mod backend;
mod collection;
#[path = "../common/mod.rs"]
mod common;
mod dialects;
mod faults;
mod snapshots;

use std::sync::atomic::{AtomicUsize, Ordering};

use aenv_repo::{Backend, Directory, Repository};
use aenv_s3::S3;
use aenv_test_support::s3::{KEY, Server};

/// Makes empty repositories.
enum Place {
    Directory(tempfile::TempDir),
    S3(Server),
}

impl Place {
    fn fresh(&self) -> Repository {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = COUNT.fetch_add(1, Ordering::Relaxed).to_string();
        match self {
            Self::Directory(dir) => Repository::new(&name, Directory::new(dir.path().join(&name))),
            Self::S3(server) => Repository::new(&name, s3(server, &name)),
        }
    }
}

fn s3(server: &Server, prefix: &str) -> S3 {
    S3::new(&server.url("127.0.0.1", prefix)).unwrap().with_key(KEY.0, KEY.1)
}

fn keys(backend: &dyn Backend, folder: &str) -> Vec<String> {
    let mut keys: Vec<_> = backend.list(folder).unwrap().into_iter().map(|object| object.key).collect();
    keys.sort();
    keys
}

macro_rules! on_both {
    ($($module:ident::$test:ident,)*) => {
        mod directory {
            $(#[test] fn $test() { crate::$module::$test(&crate::Place::Directory(tempfile::tempdir().unwrap())) })*
        }
        mod s3 {
            $(#[test] fn $test() { crate::$module::$test(&crate::Place::S3(crate::Server::start().unwrap())) })*
        }
    };
}

on_both! {
    backend::objects_are_written_read_and_listed_whole,
    snapshots::only_new_layers_go_up_and_another_node_reads_them,
    snapshots::damage_is_named_and_never_served,
    collection::what_is_named_or_held_stays,
    collection::it_may_interleave_anywhere_with_a_writer_or_a_reader,
}
