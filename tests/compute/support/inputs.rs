//! Masks and indices with garbage under their nulls, and ways to put inputs at odd offsets.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use arrow_schema::DataType;
use arrow_select::concat::concat;
use pinframe::{Device, DeviceColumn};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::arrays;
use super::numbers::{numbers, range_of};
use super::schemas::{KEY_TYPES, containers_of, leaf_layouts};
use super::seeds::Random;

/// Every leaf layout, alone and in every container.
pub(crate) fn layouts_two_deep() -> Vec<DataType> {
    let leaves = leaf_layouts().into_iter();
    leaves.flat_map(|leaf| containers_of(&leaf).into_iter().chain([leaf])).collect()
}

pub(crate) fn mask(random: &mut Random, rows: usize) -> BooleanArray {
    let share = *[0.0, 0.03, 0.5, 0.5, 0.5, 0.97, 1.0].choose(random).unwrap();
    let has_nulls = random.random_bool(0.4);
    let mut bits = |share| BooleanBuffer::collect_bool(rows, |_| random.random_bool(share));
    BooleanArray::new(bits(share), has_nulls.then(|| NullBuffer::new(bits(0.8))))
}

/// `count` random rows below `rows`, and the same as an array of some integer type.
pub(crate) fn indices(
    random: &mut Random,
    rows: usize,
    count: usize,
    null_share: f64,
) -> (Vec<Option<usize>>, ArrayRef) {
    let fits = |data_type: &&DataType| *range_of(data_type).end() >= rows as i128 - 1;
    let data_type = KEY_TYPES.iter().filter(fits).collect::<Vec<_>>();
    let data_type = *data_type.choose(random).unwrap();
    let pick =
        |_| (rows > 0 && !random.random_bool(null_share)).then(|| random.random_range(0..rows));
    let picks: Vec<_> = (0..count).map(pick).collect();
    let bits = picks.iter().map(|pick| pick.map_or_else(|| random.random(), |row| row as u64));
    let array = numbers(data_type, bits, Some(picks.iter().map(Option::is_some).collect()));
    (picks, array)
}

/// Uploads a flat array between random rows, and slices it out again on the device.
pub(crate) fn amid_junk(device: &Device, random: &mut Random, array: &dyn Array) -> DeviceColumn {
    let offset = *[0, 0, 1, 3, 8, 37, 67].choose(random).unwrap();
    let [before, after] = [offset, offset % 5].map(|n| arrays::array(random, array.data_type(), n));
    let whole = concat(&[&before, array, &after]).unwrap();
    device.upload(&whole).unwrap().slice(offset, array.len()).unwrap()
}

/// Random rows of any type: on the host, and as a slice on the device.
pub(crate) fn sliced_column(
    device: &Device,
    random: &mut Random,
    data_type: &DataType,
    rows: usize,
) -> (ArrayRef, DeviceColumn) {
    let offset = *[0, 1, 5, 67].choose(random).unwrap();
    let whole = arrays::array(random, data_type, offset + rows + offset % 3);
    (whole.slice(offset, rows), device.upload(&whole).unwrap().slice(offset, rows).unwrap())
}

/// Consecutive slices of these lengths.
pub(crate) fn split(batch: &RecordBatch, lens: &[usize]) -> Vec<RecordBatch> {
    let slice = |index: usize| batch.slice(lens[..index].iter().sum(), lens[index]);
    (0..lens.len()).map(slice).collect()
}

pub(crate) fn shared(array: impl Array + 'static) -> ArrayRef {
    Arc::new(array)
}
