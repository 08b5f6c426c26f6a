//! Random frames, a judge of values in either library, and the suite's devices and Arrow inputs.

pub(crate) mod dtypes;
pub(crate) mod frames;
pub(crate) mod values;

#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../suite/support/arrays.rs"]
pub(crate) mod arrays;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../suite/support/oracle.rs"]
pub(crate) mod oracle;
#[path = "../../suite/support/rig.rs"]
pub(crate) mod rig;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../suite/support/schemas.rs"]
pub(crate) mod schemas;
#[path = "../../suite/support/seeds.rs"]
pub(crate) mod seeds;

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{Field, Schema};
use pinframe::Device;

/// Runs `test` under the strict driver, with default thresholds and then with tiny ones.
pub(crate) fn on_each_device(test: impl Fn(&Device)) {
    for builder in [rig::standard(), rig::miniature()] {
        rig::with_device(builder, |device, _| test(device));
    }
}

pub(crate) fn on_standard_device(test: impl FnOnce(&Device)) {
    rig::with_device(rig::standard(), |device, _| test(device));
}

/// Makes a batch whose one column is named `subject`.
pub(crate) fn subject(column: ArrayRef, metadata: &[(&str, &str)]) -> RecordBatch {
    let mut field = Field::new("subject", column.data_type().clone(), true);
    for &(key, value) in metadata {
        field.metadata_mut().insert(key.to_owned(), value.to_owned());
    }
    RecordBatch::try_new(Arc::new(Schema::new(vec![field])), vec![column]).unwrap()
}
