//! Random arrays that are valid and as awkward as Arrow allows.
//!
//! Every level is a slice of something longer, offsets start anywhere, null rows hold garbage, and
//! fixed-width values are random bits: NaN payloads, decimals beyond their precision, odd dates.

use arrow_array::builder::make_view;
use arrow_array::{ArrayRef, RecordBatch, RecordBatchOptions, make_array};
use arrow_buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer};
use arrow_data::{ArrayData, ArrayDataBuilder, layout};
use arrow_schema::{DataType, Field, SchemaRef, UnionFields, UnionMode};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, RngCore};

use super::oracle::index_width;
use super::seeds::Random;

pub(crate) const MAX_LIST_LEN: usize = 3;
/// The most unused items on either side of a slice: enough to cross a 64-bit word of a bitmap.
pub(crate) const MAX_MARGIN: usize = 70;

pub(crate) fn batch(random: &mut Random, schema: &SchemaRef, rows: usize) -> RecordBatch {
    let fields = schema.fields().iter();
    let columns = fields.map(|field| column(random, field, rows)).collect();
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(schema.clone(), columns, &options).unwrap()
}

pub(crate) fn column(random: &mut Random, field: &Field, rows: usize) -> ArrayRef {
    sliced(random, field.data_type(), field.is_nullable(), rows)
}

/// An array that may hold nulls.
pub(crate) fn array(random: &mut Random, data_type: &DataType, rows: usize) -> ArrayRef {
    sliced(random, data_type, true, rows)
}

/// A row count of up to `most` that favours the edges of bytes and words.
pub(crate) fn row_count(random: &mut Random, most: usize) -> usize {
    let edge = *[0, 1, 7, 8, 9, 63, 64, 65].choose(random).unwrap();
    match random.random_bool(0.3) {
        true => edge.min(most),
        false => random.random_range(0..=most),
    }
}

/// The start and length of a slice of `rows` rows.
pub(crate) fn window(random: &mut Random, rows: usize) -> (usize, usize) {
    let len = row_count(random, rows);
    (random.random_range(0..=rows - len), len)
}

/// Random bytes, aligned for any type.
pub(crate) fn noise(random: &mut Random, len: usize) -> Buffer {
    let mut bytes = MutableBuffer::from_len_zeroed(len);
    random.fill_bytes(&mut bytes);
    bytes.into()
}

fn sliced(random: &mut Random, data_type: &DataType, nullable: bool, rows: usize) -> ArrayRef {
    let (before, after) = (margin(random), margin(random));
    let whole = whole(random, data_type, nullable, before + rows + after);
    make_array(whole).slice(before, rows)
}

fn margin(random: &mut Random) -> usize {
    let most = *[0, 0, 9, MAX_MARGIN].choose(random).unwrap();
    random.random_range(0..=most)
}

fn whole(random: &mut Random, data_type: &DataType, nullable: bool, rows: usize) -> ArrayData {
    use DataType::*;
    let nulls = match layout(data_type).can_contain_null_mask {
        true => validity(random, nullable, rows),
        false => None,
    };
    let width = index_width(data_type);
    let base = ArrayData::builder(data_type.clone()).len(rows).nulls(nulls.clone());
    let builder = match data_type {
        Null => base,
        Boolean => base.add_buffer(noise(random, rows.div_ceil(8))),
        FixedSizeBinary(size) => base.add_buffer(noise(random, rows * *size as usize)),
        Binary | LargeBinary => base.buffers(strings(random, binary, width, rows)),
        Utf8 | LargeUtf8 => base.buffers(strings(random, text, width, rows)),
        BinaryView => base.buffers(views(random, binary, rows)),
        Utf8View => base.buffers(views(random, text, rows)),
        List(item) | LargeList(item) | Map(item, _) => list(random, base, item, width, rows),
        ListView(item) | LargeListView(item) => list_view(random, base, item, width, rows),
        FixedSizeList(item, size) => {
            base.add_child_data(child(random, item, rows * *size as usize))
        }
        Struct(fields) => base.child_data(fields.iter().map(|f| child(random, f, rows)).collect()),
        Union(variants, UnionMode::Sparse) => sparse_union(random, base, variants, rows),
        Union(variants, UnionMode::Dense) => dense_union(random, base, variants, rows),
        Dictionary(key, values) => {
            let all_null = nulls.as_ref().map_or(0, NullBuffer::null_count) == rows;
            let entries = random.random_range(usize::from(!all_null)..100);
            let keys = (0..rows).map(|row| match &nulls {
                Some(nulls) if nulls.is_null(row) => random.next_u64() as usize,
                _ => random.random_range(0..entries),
            });
            base.add_buffer(integers(keys, index_width(key)))
                .add_child_data(sliced(random, values, nullable, entries).to_data())
        }
        RunEndEncoded(ends, values) => runs(random, base, ends, values, rows),
        _ => base.add_buffer(noise(random, rows * width)),
    };
    builder.build().expect("the generator makes valid arrays")
}

fn child(random: &mut Random, field: &Field, rows: usize) -> ArrayData {
    column(random, field, rows).to_data()
}

/// A bitmap whose bit offset has nothing to do with the offset of the values.
fn validity(random: &mut Random, nullable: bool, rows: usize) -> Option<NullBuffer> {
    let shares = [None, Some(0.0), Some(0.02), Some(0.3), Some(0.3), Some(1.0)];
    let null_share = shares.choose(random).unwrap().filter(|_| nullable)?;
    let before = margin(random);
    let bits = BooleanBuffer::collect_bool(before + rows, |_| !random.random_bool(null_share));
    Some(NullBuffer::new(bits.slice(before, rows)))
}

fn integers(values: impl IntoIterator<Item = usize>, width: usize) -> Buffer {
    let mut bytes = Vec::new();
    for value in values {
        bytes.extend_from_slice(&value.to_le_bytes()[..width]);
    }
    Buffer::from_slice_ref(bytes)
}

type Content = fn(&mut Random) -> Vec<u8>;

/// Mostly near 12, the most that a view holds inline.
fn content_len(random: &mut Random) -> usize {
    match random.random_range(0..100) {
        0 => random.random_range(0..700),
        _ => random.random_range(0..28),
    }
}

fn binary(random: &mut Random) -> Vec<u8> {
    let mut bytes = vec![0; content_len(random)];
    random.fill_bytes(&mut bytes);
    bytes
}

fn text(random: &mut Random) -> Vec<u8> {
    let len = content_len(random);
    let mut text = String::with_capacity(len + 3);
    while text.len() < len {
        text.push(match random.next_u32() as u8 {
            ascii @ ..128 => char::from(ascii),
            other => ['q', 'z', 'é', '語', '🦀'][usize::from(other) % 5],
        });
    }
    text.into_bytes()
}

fn strings(random: &mut Random, content: Content, width: usize, rows: usize) -> Vec<Buffer> {
    let mut payload = vec![b'<'; margin(random)];
    let mut offsets = vec![payload.len()];
    for _ in 0..rows {
        payload.extend(content(random));
        offsets.push(payload.len());
    }
    payload.resize(payload.len() + margin(random), b'>');
    vec![integers(offsets, width), payload.into()]
}

/// Views into several buffers, some repeated, with or without gaps that no view reaches.
fn views(random: &mut Random, content: Content, rows: usize) -> Vec<Buffer> {
    let mut payloads = vec![Vec::new(); random.random_range(1..=4)];
    let widest_gap = *[0, 0, 8, 100].choose(random).unwrap();
    let mut views: Vec<u128> = Vec::with_capacity(rows);
    for _ in 0..rows {
        let view = match views.choose(random) {
            Some(&earlier) if random.random_bool(0.1) => earlier,
            _ => {
                let bytes = content(random);
                let buffer = random.random_range(0..payloads.len());
                let payload = &mut payloads[buffer];
                payload.resize(payload.len() + random.random_range(0..=widest_gap), 0xff);
                let view = make_view(&bytes, buffer as u32, payload.len() as u32);
                if bytes.len() > 12 {
                    payload.extend(bytes);
                }
                view
            }
        };
        views.push(view);
    }
    if random.random() {
        views.shuffle(random);
    }
    let payloads = payloads.into_iter().map(Buffer::from_vec);
    [Buffer::from_vec(views)].into_iter().chain(payloads).collect()
}

fn list(
    random: &mut Random,
    base: ArrayDataBuilder,
    item: &Field,
    width: usize,
    rows: usize,
) -> ArrayDataBuilder {
    let longest = *[0, 1, MAX_LIST_LEN, MAX_LIST_LEN].choose(random).unwrap();
    let mut offsets = vec![margin(random)];
    for row in 0..rows {
        offsets.push(offsets[row] + random.random_range(0..=longest));
    }
    let items = offsets[rows] + margin(random);
    base.add_buffer(integers(offsets, width)).add_child_data(child(random, item, items))
}

/// Lists that overlap, and lie in order, in reverse or anywhere.
fn list_view(
    random: &mut Random,
    base: ArrayDataBuilder,
    item: &Field,
    width: usize,
    rows: usize,
) -> ArrayDataBuilder {
    let first = margin(random);
    let end = first + random.random_range(0..=2 * rows);
    let items = end + margin(random);
    let mut spans: Vec<_> = (0..rows)
        .map(|_| {
            let start = random.random_range(first..=end);
            match random.random_range(0..=MAX_LIST_LEN.min(end - start)) {
                // An empty list may point far from its neighbours.
                0 => (*[0, start, items].choose(random).unwrap(), 0),
                size => (start, size),
            }
        })
        .collect();
    match random.random_range(0..3) {
        0 => spans.sort_unstable(),
        1 => spans.sort_unstable_by(|a, b| b.cmp(a)),
        _ => {}
    }
    base.add_buffer(integers(spans.iter().map(|span| span.0), width))
        .add_buffer(integers(spans.iter().map(|span| span.1), width))
        .add_child_data(child(random, item, items))
}

/// The variant of each row. Some variants may never occur.
fn choices(random: &mut Random, variants: &UnionFields, rows: usize) -> Vec<usize> {
    let first = random.random_range(0..variants.len()) * usize::from(random.random_bool(0.3));
    let choose = |_| random.random_range(first..variants.len());
    (0..rows).map(choose).collect()
}

fn type_ids(variants: &UnionFields, choices: &[usize]) -> Buffer {
    choices.iter().map(|&choice| variants[choice].0).collect()
}

fn sparse_union(
    random: &mut Random,
    base: ArrayDataBuilder,
    variants: &UnionFields,
    rows: usize,
) -> ArrayDataBuilder {
    base.add_buffer(type_ids(variants, &choices(random, variants, rows)))
        .child_data(variants.iter().map(|(_, f)| child(random, f, rows)).collect())
}

/// Rows skip and share child rows, and at times go backwards, which arrow-rs accepts.
fn dense_union(
    random: &mut Random,
    base: ArrayDataBuilder,
    variants: &UnionFields,
    rows: usize,
) -> ArrayDataBuilder {
    let mut choices = choices(random, variants, rows);
    let mut cursors: Vec<_> = variants.iter().map(|_| margin(random)).collect();
    let mut lens = vec![0; variants.len()];
    let mut offsets = Vec::with_capacity(rows);
    for &choice in &choices {
        offsets.push(cursors[choice]);
        lens[choice] = cursors[choice] + 1;
        cursors[choice] += random.random_range(0..=2);
    }
    if random.random_bool(0.2) {
        choices.reverse();
        offsets.reverse();
    }
    let children = variants.iter().zip(lens).map(|((_, field), len)| {
        let len = len + margin(random);
        child(random, field, len)
    });
    base.add_buffer(type_ids(variants, &choices))
        .add_buffer(integers(offsets, 4))
        .child_data(children.collect())
}

fn runs(
    random: &mut Random,
    base: ArrayDataBuilder,
    ends: &Field,
    values: &Field,
    rows: usize,
) -> ArrayDataBuilder {
    let longest = *[1, 4, 100].choose(random).unwrap();
    let (mut run_ends, mut end) = (Vec::new(), 0);
    while end < rows {
        end = rows.min(end + random.random_range(1..=longest));
        run_ends.push(end);
    }
    let count = run_ends.len();
    let run_ends = ArrayData::builder(ends.data_type().clone())
        .len(count)
        .add_buffer(integers(run_ends, index_width(ends.data_type())));
    base.child_data(vec![run_ends.build().unwrap(), child(random, values, count)])
}
