//! `aenv-server`: a node, or a cluster's gateway.

#[cfg(node)]
use aenv_server::main;
#[cfg(not(node))]
include!("../not_a_node.rs");
