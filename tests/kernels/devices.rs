//! Devices that must leave nothing behind, once their users' streams are done.
//!
//! Dropping a device does not wait for those streams, so the last memory may go in the background.

use pinframe::testing::{Resources, Strict};
use pinframe::{Device, DeviceBuilder};

use crate::eventually;
use crate::support::rig::assert_clean;
pub(crate) use crate::support::rig::{miniature, standard};
use crate::support::seeds::on_failure;

pub(crate) fn with_device(builder: DeviceBuilder, test: impl FnOnce(&Device, &Strict)) {
    with_driver(builder, Strict::new(), test);
}

pub(crate) fn with_driver(
    builder: DeviceBuilder,
    strict: Strict,
    test: impl FnOnce(&Device, &Strict),
) {
    test(&builder.strict(&strict).build().expect("a device"), &strict);
    assert_clean_in_the_end(&strict);
}

#[track_caller]
pub(crate) fn assert_clean_in_the_end(strict: &Strict) {
    let _note = on_failure(format!("{strict:?} had {:?}", strict.violations()));
    eventually("everything was released", || strict.live() == Resources::default());
    assert_clean(strict);
}
