//! Strings past 2 GiB, where a view's offset would turn negative for other readers.

use arrow_array::LargeStringArray;
use arrow_array::cast::AsArray;
use arrow_buffer::OffsetBuffer;

use crate::support::on_standard_device;

#[test]
#[ignore = "needs 12 GiB of memory"]
fn large_strings_become_views_with_signed_offsets() {
    const ROWS: usize = 2_100_000;
    const LEN: usize = 1024;
    let last = "z".repeat(LEN);
    let mut bytes = vec![b'a'; ROWS * LEN];
    bytes[(ROWS - 1) * LEN..].copy_from_slice(last.as_bytes());
    let strings =
        LargeStringArray::new(OffsetBuffer::from_repeated_length(LEN, ROWS), bytes.into(), None);
    on_standard_device(|device| {
        let series = device.download_polars(&device.upload(&strings).unwrap()).unwrap();
        drop(strings);
        let views = series.str().unwrap().downcast_as_array();
        assert!(views.views().iter().all(|view| i32::try_from(view.offset).is_ok()));
        assert_eq!(views.value(ROWS - 1), last);

        let array = device.download(&device.upload_polars(&series).unwrap()).unwrap();
        let views = array.as_string_view();
        assert!(views.views().iter().all(|view| i32::try_from(view >> 96).is_ok()));
        assert_eq!(views.value(ROWS - 1), last);
    });
}
