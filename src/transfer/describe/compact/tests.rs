//! Compaction against a serial reference, on random columns and random ranges.

use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow_array::builder::make_view;
use arrow_buffer::NullBuffer;
use arrow_data::ByteView;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use super::*;
use crate::column::MAX_PAYLOAD;
use crate::system::Stores;
use crate::transfer::describe::view_rows::ViewChunk;

/// Makes a slice, a filter or a shuffle of strings that lie in a few buffers.
fn random_chunk(random: &mut SmallRng, rows: usize) -> ViewChunk {
    let longest = *[12, 14, 40, 150, 400].choose(random).unwrap();
    let kept = *[1.0, 1.0, 0.999, 0.8, 0.25].choose(random).unwrap();
    let null_share = *[0.0, 0.0, 0.01, 0.5, 1.0].choose(random).unwrap();
    let has_stray_views = random.random_bool(0.5);
    let mut payload = vec![Vec::new()];
    let mut kept_rows = Vec::new();
    while kept_rows.len() < rows {
        if random.random_ratio(1, 3000) {
            payload.push(Vec::new());
        }
        let mut string = vec![0; random.random_range(0..=longest)];
        random.fill(&mut string[..]);
        let index = payload.len() - 1;
        let view = make_view(&string, index as u32, payload[index].len() as u32);
        let is_valid = !random.random_bool(null_share);
        if is_valid && string.len() > 12 {
            payload[index].extend(string);
        }
        if random.random_bool(kept) {
            let stray = if has_stray_views { random.random() } else { 0 };
            kept_rows.push((if is_valid { view } else { stray }, is_valid));
        }
    }
    if random.random_ratio(1, 5) {
        kept_rows.shuffle(random);
    }
    let offset = random.random_range(0..70);
    let validity = (0..offset).map(|_| false).chain(kept_rows.iter().map(|row| row.1));
    ViewChunk {
        views: kept_rows.iter().map(|row| row.0).collect(),
        nulls: (null_share > 0.0).then(|| validity.collect::<NullBuffer>().slice(offset, rows)),
        payload: payload.into_iter().map(Buffer::from_vec).collect(),
    }
}

/// Returns the bytes of the views, and then of each payload buffer.
fn reference(chunks: &[ViewChunk], span: usize) -> Vec<Vec<u8>> {
    let mut views = Vec::new();
    let mut payload: Vec<Vec<u8>> = Vec::new();
    for chunk in chunks {
        for (row, &bits) in chunk.views.iter().enumerate() {
            let is_null = chunk.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
            let mut view = ByteView::from(if is_null { 0 } else { bits });
            if view.length > 12 {
                let buffer = &chunk.payload[view.buffer_index as usize];
                let string = &buffer[view.offset as usize..][..view.length as usize];
                if payload.last().is_none_or(|last| last.len() + string.len() > span) {
                    payload.push(Vec::new());
                }
                view.buffer_index = payload.len() as u32 - 1;
                view.offset = payload.last().unwrap().len() as u32;
                payload.last_mut().unwrap().extend(string);
            }
            views.extend(view.as_u128().to_le_bytes());
        }
    }
    [vec![views], payload].concat()
}

fn compacted(chunks: &[ViewChunk], limit: usize) -> Option<Vec<Source>> {
    compact(ChunkedViews::new(chunks.to_vec()), limit, MAX_PAYLOAD, None).unwrap()
}

/// Fills a source in ranges of random lengths, which are multiples of `unit`.
fn read(source: &Source, unit: usize, random: &mut SmallRng) -> Vec<u8> {
    let mut bytes = vec![0xEE; source.len()];
    let mut start = 0;
    while start < bytes.len() {
        let longest = *[3, 100, 5000, 100_000].choose(random).unwrap();
        let end = bytes.len().min(start + unit * random.random_range(0..=longest));
        source.fill(start, &mut bytes[start..end], Stores::Cached);
        start = end;
    }
    bytes
}

/// Makes strings of these lengths that follow each other in one buffer.
fn adjacent(lens: impl IntoIterator<Item = usize>) -> ViewChunk {
    let mut payload = Vec::new();
    let view = |len: usize| {
        let start = payload.len();
        payload.extend((start..start + len).map(|at| at as u8));
        make_view(&payload[start..], 0, start as u32)
    };
    let views = lens.into_iter().map(view).collect();
    ViewChunk { views, nulls: None, payload: [Buffer::from_vec(payload)].into() }
}

#[test]
fn any_range_of_any_column_matches_a_serial_compaction() {
    let workers = Workers::new(3).unwrap();
    for seed in 0..150 {
        let random = &mut SmallRng::seed_from_u64(seed);
        let longest = *[2, 600, 6000, 2 * MIN_VIEWS_MEASURED_IN_PARALLEL].choose(random).unwrap();
        let mut chunks = Vec::new();
        for _ in 0..random.random_range(1..=4) {
            let rows = random.random_range(0..=longest);
            chunks.push(random_chunk(random, rows));
        }
        let span = *[300, 20_000, 500_000, MAX_PAYLOAD].choose(random).unwrap();
        let workers = random.random_bool(0.8).then_some(&workers);

        let expected = reference(&chunks, span);
        let sources = compact(ChunkedViews::new(chunks), usize::MAX, span, workers);
        let sources = sources.unwrap().unwrap();
        assert_eq!(sources.len(), expected.len(), "seed {seed}");
        for (index, (source, expected)) in sources.iter().zip(expected).enumerate() {
            let unit = if index == 0 { size_of::<u128>() } else { 1 };
            assert!(read(source, unit, random) == expected, "buffer {index} of seed {seed}");
        }
    }
}

#[test]
fn rows_are_compacted_only_below_the_limit() {
    for rows in [10, 1000, 100_000] {
        let chunks = [adjacent((0..rows).map(|row| if row % 2 == 0 { 40 } else { 5 }))];
        assert!(compacted(&chunks, 20 * rows + 1).is_some(), "{rows} rows");
        assert!(compacted(&chunks, 20 * rows).is_none(), "{rows} rows");
    }
}

#[test]
fn a_sample_tells_a_whole_column_from_a_filter() {
    let random = &mut SmallRng::seed_from_u64(1);
    for rows in [1000, 50_000] {
        let whole = adjacent((0..rows).map(|_| random.random_range(5..80)));
        let payload = whole.payload[0].len();
        let filter = whole.views.iter().copied().filter(|_| random.random_bool(0.4)).collect();
        let filter = ViewChunk { views: filter, ..whole.clone() };
        assert!(ChunkedViews::new([whole]).clearly_reach(payload / 2));
        assert!(!ChunkedViews::new([filter]).clearly_reach(payload / 2));
    }
}

#[test]
fn a_slice_sends_its_strings_from_where_they_lie() {
    let whole = adjacent([50; 20_000]);
    let slice = ViewChunk { views: whole.views.slice(3000, 5000), ..whole.clone() };
    let sources = compacted(&[slice], usize::MAX).unwrap();
    assert!(std::ptr::eq(sources[1].verbatim(), &whole.payload[0][150_000..400_000]));
}

#[test]
fn short_strings_send_their_views_from_where_they_lie() {
    let chunk = adjacent([7; 1000]);
    let [views] = &compacted(std::slice::from_ref(&chunk), 3500).unwrap()[..] else {
        panic!("there is a payload")
    };
    assert!(std::ptr::eq(views.verbatim(), chunk.views.inner().as_slice()));
}

#[test]
fn a_view_outside_its_payload_is_never_read() {
    let whole = adjacent([50; 5000]);
    let cut_off = [whole.payload[0].slice_with_length(0, 249_999)].into();
    for payload in [cut_off, Arc::from([])] {
        let sources = compacted(&[ViewChunk { payload, ..whole.clone() }], usize::MAX).unwrap();
        let fill = || sources[1].fill(0, &mut vec![0; 250_000], Stores::Cached);
        assert!(catch_unwind(AssertUnwindSafe(fill)).is_err());
    }
}
