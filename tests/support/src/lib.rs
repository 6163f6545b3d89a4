//! What tests and benchmarks share. No program that is installed uses it.

pub mod cap;
pub mod etcd;
pub mod reference;
pub mod s3;
