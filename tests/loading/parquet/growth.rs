//! Memory grows no faster than the file, and that of batches not with it.

use std::iter;

use pinframe::arrow_schema::DataType;

use super::{Handmade, count_rows, first_entry_repeated};
use crate::files::{parquet, parts, table};
use crate::heap::{Allocated, allocated_by, alone};
use crate::support::MIB;
use crate::support::samples::{batch_of, integers};

#[track_caller]
fn cost_of(file: &[u8], rows: usize) -> Allocated {
    let (outcome, allocated) = allocated_by(|| count_rows(file));
    assert_eq!(outcome, Ok(rows));
    println!("{rows} rows in {} bytes: {allocated:?}", file.len());
    allocated
}

#[test]
fn small_row_groups_take_memory_by_their_rows() {
    alone(|| {
        let [few, many] = [1000, 10_000]
            .map(|groups| cost_of(&parquet(&parts(&table(10 * groups), 10)), 10 * groups));
        assert!(many.total < 11 * few.total);
        // A whole batch for each would take megabytes.
        assert!(many.total < 10_000 * 64 * 1024 && many.peak < 64 * MIB);
    });
}

#[test]
fn twenty_times_the_columns_allocate_twenty_times_as_much() {
    alone(|| {
        let [few, many] = [1000, 20_000].map(|columns| {
            cost_of(&parquet(&[batch_of(iter::repeat_n(integers(0, 80), columns))]), 10)
        });
        assert!(many.total < 22 * few.total);
    });
}

#[test]
fn text_that_a_dictionary_hides_is_decoded_a_part_at_a_time() {
    const ROWS: usize = 1 << 17;
    alone(|| {
        let pages = first_entry_repeated(&[&[b'a'; 16 * 1024]], ROWS);
        let file = Handmade::new("required binary x;", ROWS, pages);
        let allocated = cost_of(&file.with_arrow_type(DataType::LargeBinary).bytes(), ROWS);
        assert!(allocated.total > 2048 * MIB && allocated.peak < 768 * MIB);
    });
}
