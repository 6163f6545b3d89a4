//! `aenv-guest`: a sandbox's first process.

#[cfg(node)]
use aenv_guest::main;
#[cfg(not(node))]
include!("../not_a_node.rs");
