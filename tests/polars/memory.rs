//! A downloaded series lives in the pool's block, which Polars never writes and gives back.

use polars::prelude::*;

use crate::support::frames::frame_of;
use crate::support::on_standard_device;

const ROWS: i64 = 1 << 18;

fn numbers() -> Series {
    Int64Chunked::from_vec("n".into(), (0..ROWS).collect()).into_series()
}

fn address(series: &Series) -> *const i64 {
    series.i64().unwrap().cont_slice().unwrap().as_ptr()
}

#[test]
fn the_pinned_block_is_the_memory_of_the_series_until_its_last_slice_goes() {
    on_standard_device(|device| {
        let resident = device.upload_polars(&frame_of(numbers())).unwrap();
        let pinned = || device.statistics().pinned.used;
        let idle = pinned();

        let frame = device.download_polars(&resident).unwrap();
        assert_eq!(pinned(), idle + 8 * ROWS as usize);
        let block = address(frame.columns()[0].as_materialized_series());
        let tail = frame.tail(Some(1));
        drop(frame);
        assert_eq!(pinned(), idle + 8 * ROWS as usize);
        drop(tail);
        assert_eq!(pinned(), idle);

        let arrow = device.download(&resident).unwrap();
        assert_eq!(arrow[0].column(0).to_data().buffers()[0].as_ptr(), block.cast());
    });
}

#[test]
fn changing_a_downloaded_series_copies_it_first() {
    on_standard_device(|device| {
        let resident = device.upload_polars(&numbers()).unwrap();
        let idle = device.statistics().pinned.used;
        let mut changed = device.download_polars(&resident).unwrap().i64().unwrap().clone();
        changed.apply_mut(|number| -number);
        let mut extended = device.download_polars(&resident).unwrap();
        extended.extend(&numbers()).unwrap();
        assert_eq!(device.statistics().pinned.used, idle);

        assert_eq!(device.download_polars(&resident).unwrap(), numbers());
        assert!(changed.into_no_null_iter().eq((0..ROWS).map(|number| -number)));
        assert!(extended.i64().unwrap().into_no_null_iter().eq((0..ROWS).chain(0..ROWS)));
    });
}

#[test]
fn changing_the_source_leaves_the_upload_alone() {
    on_standard_device(|device| {
        let source = numbers();
        let resident = device.upload_polars(&source).unwrap();
        let mut changed = source.i64().unwrap().clone();
        drop(source);
        changed.apply_mut(|_| 0);
        assert_eq!(device.download_polars(&resident).unwrap(), numbers());
    });
}
