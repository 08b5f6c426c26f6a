//! The async calls give what the blocking ones give.

use futures::executor::block_on;
use pinframe::DownloadOptions;

use crate::support::frames::{frame, series};
use crate::support::rig::{miniature, with_device};
use crate::support::seeds::for_each_seed;
use crate::support::values::{assert_same_frame, assert_same_series};
use crate::support::{dtypes, on_each_device};

#[test]
fn frames_and_series_make_the_round_trip() {
    on_each_device(|device| {
        for_each_seed(20, |random| {
            let source = frame(random);
            let table = block_on(device.upload_polars_async(&source)).unwrap();
            assert_same_frame(&block_on(device.download_polars_async(&table)).unwrap(), &source);

            let batch = block_on(device.upload_polars_merged_async(&source)).unwrap();
            let ordinary = DownloadOptions::new().pinned(false);
            let back = device.download_polars_with_async(&batch, &ordinary).wait().unwrap();
            assert_same_frame(&back, &source);

            let dtype = dtypes::any(random);
            let source = series(random, &dtype, &[30, 0, 5]);
            let column = device.upload_polars_async(&source).wait().unwrap();
            assert_same_series(&device.download_polars_async(&column).wait().unwrap(), &source);
        });
    });
}

#[test]
fn the_calling_thread_never_meets_the_driver() {
    with_device(miniature(), |device, strict| {
        for_each_seed(10, |random| {
            let source = frame(random);
            strict.reset_counts();
            let back = block_on(async {
                device.download_polars_async(&device.upload_polars_async(&source).await?).await
            });
            assert_eq!((strict.own_calls(), strict.waits()), (0, 0));
            assert_same_frame(&back.unwrap(), &source);
        });
    });
}
