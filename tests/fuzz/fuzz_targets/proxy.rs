//! The proxy's routing, headers and signatures.
#![no_main]

aenv_fuzz::target!(aenv_api::fuzz::REQUESTS);
