//! What the tests share: devices under watch, inputs, and ways to judge what comes back.

pub(crate) mod arrays;
pub(crate) mod image;
pub(crate) mod narrow;
pub(crate) mod oracle;
pub(crate) mod rig;
pub(crate) mod samples;
pub(crate) mod schemas;
pub(crate) mod seeds;

mod self_check;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
