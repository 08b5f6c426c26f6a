//! The unit tests of pinframe-benches. That package's manifest says why they are here.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use pinframe::arrow_array::RecordBatch;
use pinframe_benches::{
    HostData, Interval, SmallTransfers, Workload, median, overlapping, quantile,
};

#[test]
fn statistics_of_known_samples() {
    assert_eq!(median(&[9.0]), 9.0);
    assert_eq!(median(&[5.0, 1.0, 3.0]), 3.0);
    assert_eq!(median(&[8.0, 1.0, 2.0, 4.0]), 3.0);
    let hundred: Vec<f64> = (1..=100).rev().map(f64::from).collect();
    assert_eq!([0.0, 0.99, 1.0].map(|share| quantile(&hundred, share)), [1.0, 99.0, 100.0]);
}

#[test]
fn a_call_counts_whole_if_any_of_it_overlaps() {
    let zero = Instant::now();
    let at = |seconds| zero + Duration::from_secs(seconds);
    let interval = |(start, end)| Interval { start: at(start), end: at(end) };
    let small = [(0, 9), (9, 11), (12, 13), (19, 23), (23, 30), (29, 45)].map(interval);
    assert_eq!(overlapping(&small, &[(10, 20), (30, 40)].map(interval)), [2.0, 1.0, 4.0, 16.0]);
}

#[test]
fn small_calls_begin_before_the_bulk_and_go_on_beside_it() {
    let (sender, calls) = mpsc::channel();
    let mut small_transfers = SmallTransfers::new(&[1, 2, 3], |&source| {
        sender.send(source).unwrap();
        Ok(10 * source)
    });
    let bulk = || {
        let before: Vec<i32> = calls.try_iter().take(3).collect();
        Ok((before, calls.iter().take(4).collect::<Vec<_>>()))
    };
    assert_eq!(small_transfers.during(bulk).unwrap(), (vec![1, 2, 3], vec![1, 2, 3, 1]));
    assert_eq!(small_transfers.finish().1, [10, 20, 30]);
}

#[test]
fn a_changed_column_or_a_missing_batch_is_a_difference() {
    let batch = Workload::Wide(3).generate(1.0).unwrap();
    let [first, second, _] = batch.columns() else { panic!("three columns") };
    let columns = vec![first.clone(), second.clone(), second.clone()];
    let changed = RecordBatch::try_new(batch.schema(), columns).unwrap();
    assert_eq!(batch.difference(&batch), None);
    assert_eq!(changed.difference(&batch).as_deref(), Some("c2"));
    assert!(vec![batch.clone()].difference(&vec![batch; 2]).is_some());
}
