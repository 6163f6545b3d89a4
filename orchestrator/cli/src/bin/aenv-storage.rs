//! `aenv-storage`: serves layers as block devices.

#[cfg(node)]
use aenv_storage::main;
#[cfg(not(node))]
include!("../not_a_node.rs");
