//! The rig of targets whose memory is released in the background: exports, imports and what a loader
//! read ahead. They include this file by its path.

use pinframe::testing::Strict;
use pinframe::{Device, DeviceBuilder};

use crate::support::samples::assert_clean_in_the_end;

pub(crate) fn with_device(builder: DeviceBuilder, test: impl FnOnce(&Device, &Strict)) {
    let strict = Strict::new();
    test(&builder.strict(&strict).build().expect("a device"), &strict);
    assert_clean_in_the_end(&strict);
}
