//! `aenv-vmm`: runs one guest.

#[cfg(node)]
use aenv_vmm::main;
#[cfg(not(node))]
include!("../not_a_node.rs");
