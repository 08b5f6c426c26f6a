//! Models of what each operation must give, and the suite's devices and inputs.

pub(crate) mod inputs;
pub(crate) mod numbers;
pub(crate) mod rows;

#[path = "../../suite/support/arrays.rs"]
pub(crate) mod arrays;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../suite/support/image.rs"]
pub(crate) mod image;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../suite/support/oracle.rs"]
pub(crate) mod oracle;
#[path = "../../suite/support/rig.rs"]
pub(crate) mod rig;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../suite/support/samples.rs"]
pub(crate) mod samples;
#[path = "../../suite/support/schemas.rs"]
pub(crate) mod schemas;
#[path = "../../suite/support/seeds.rs"]
pub(crate) mod seeds;

use pinframe::Device;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

pub(crate) fn on_standard_device(test: impl FnOnce(&Device)) {
    rig::with_device(rig::standard(), |device, _| test(device));
}

/// Checks that a result is an error of this pattern.
macro_rules! assert_fails {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {
        match $result.map(drop) {
            Err($pattern) $(if $guard)? => {}
            other => panic!("{other:?} is not {}", stringify!($pattern $(if $guard)?)),
        }
    };
}
