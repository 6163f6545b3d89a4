//! What tests and benchmarks share. No program that is installed uses it.

pub mod cap;
pub mod etcd;
pub mod reference;
pub mod s3;

// With it, a build has the same features of every crate as the tests, which then compile nothing a second time.
use proptest as _;
