//! What a guest sends to the name server and the gate, and the policy that judges it.
#![no_main]

aenv_fuzz::target!(aenv_network::fuzz::QUERIES, aenv_network::fuzz::OPENINGS, aenv_network::fuzz::POLICIES);
