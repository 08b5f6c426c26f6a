//! Joining chunks whose dictionaries differ. The values are united on the host, by the code that
//! merges an upload. The keys stay on the device.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::types::ArrowDictionaryKeyType;
use arrow_array::{ArrayRef, DictionaryArray, PrimitiveArray, downcast_integer};
use arrow_buffer::ArrowNativeType;
use arrow_schema::{DataType, Field};
use smallvec::smallvec;

use super::Job;
use super::concat::starts;
use super::job::Contents;
use super::kernels::{GatherValues, Gathered, Gathering, List};
use super::take::integers_of;
use crate::column::{DeviceColumn, Kept};
use crate::error::{Error, Result};

/// Returns the chunks' dictionary values, if all chunks have the same ones.
pub(super) fn shared_dictionary(chunks: &[DeviceColumn]) -> Option<&DeviceColumn> {
    let first = &chunks[0].children()[0];
    let expected = first.identity();
    chunks[1..].iter().all(|chunk| chunk.children()[0].identity() == expected).then_some(first)
}

/// Gives a joined column the origin of its chunks. Several chunks have no common order. Their
/// values are still the original's if all come from one original, and no key was rewritten.
pub(super) fn origin_of_joined(joined: DeviceColumn, chunks: &[DeviceColumn]) -> DeviceColumn {
    let with_origin = chunks.iter().filter_map(|chunk| Some((chunk, chunk.origin.as_ref()?)));
    let Some((source, origin)) =
        with_origin.clone().min_by_key(|(_, origin)| origin.kept < Kept::Type)
    else {
        return joined;
    };
    let dictionaries = |column: &DeviceColumn| {
        let mut identities = Vec::new();
        column.for_each_dictionary(&mut |values| identities.push(values.identity()));
        identities
    };
    let originals = with_origin.filter(|(chunk, other)| {
        Arc::ptr_eq(&other.about, &origin.about) && chunk.kept() >= Kept::Values
    });
    let kept = match chunks.len() {
        1 => Kept::Order,
        count if originals.count() == count && dictionaries(&joined) == dictionaries(source) => {
            Kept::Values
        }
        _ => Kept::Type,
    };
    joined.with_origin_of(source, kept)
}

/// Makes a dictionary array with one row for each value that a key can name.
pub(crate) fn each_key(keys: &DataType, values: ArrayRef) -> Result<ArrayRef> {
    fn of<K: ArrowDictionaryKeyType>(values: ArrayRef) -> Result<ArrayRef> {
        let keys: Vec<K::Native> = (0..values.len()).map_while(K::Native::from_usize).collect();
        Ok(Arc::new(DictionaryArray::try_new(PrimitiveArray::<K>::new(keys.into(), None), values)?))
    }
    macro_rules! with_keys {
        ($key:ty) => {
            of::<$key>(values)
        };
    }
    downcast_integer! {
        keys => (with_keys),
        _ => Err(Error::Internal { reason: "a dictionary's keys are not integers" }),
    }
}

impl Job<'_> {
    /// Joins dictionary chunks, and returns the new keys and the united values.
    ///
    /// # Safety
    /// The job must hold the chunks, and they must be dictionaries with these keys.
    pub(super) unsafe fn unite(
        &mut self,
        chunks: &[DeviceColumn],
        keys: &DataType,
        field: &Field,
    ) -> Result<Contents> {
        let mut distinct = Vec::new();
        let mut seen = HashMap::new();
        let position_of = |chunk: &DeviceColumn| {
            *seen.entry(chunk.children()[0].identity()).or_insert_with(|| {
                distinct.push(chunk.children()[0].clone());
                distinct.len() - 1
            })
        };
        let positions: Vec<usize> = chunks.iter().map(position_of).collect();

        // Once these arrays are merged, their keys give the new key for each old one.
        self.wait()?;
        let engine = self.engine;
        let values = self.fetch_columns(distinct, field.name())?;
        let arrays =
            values.into_iter().map(|values| each_key(keys, values)).collect::<Result<Vec<_>>>()?;
        let pending =
            engine.upload_column(self.call, arrays.iter().map(|array| &**array), Some(field))?;
        let merged = engine.wait(pending)?;
        self.hold(&merged);
        let lens = arrays.iter().map(|array| array.len());
        let new_keys: Vec<_> = starts(lens.clone())
            .zip(lens)
            .map(|(start, len)| merged.slice_rows(start..start + len))
            .collect();

        let width = keys.primitive_width().unwrap_or(0);
        let lens = chunks.iter().map(DeviceColumn::len);
        let to = self.allocate(lens.clone().sum::<usize>().saturating_mul(width))?;
        for ((chunk, position), row) in chunks.iter().zip(positions).zip(starts(lens)) {
            let new_keys = &new_keys[position];
            let fault = self.check_bounds(chunk.is_trusted(), field.name())?;
            let from = new_keys.window(0).address;
            let to = to.address() + (row * width) as u64;
            let gathered = [Gathered { from, to, width: width as u64, if_none: 0 }];
            // SAFETY: the old keys are checked against the new, and each row has its place.
            unsafe {
                let old_keys =
                    self.resolve(chunk, integers_of(chunk, keys), new_keys.len(), fault)?;
                let gather = |(_, columns)| {
                    GatherValues(Gathering { selection: old_keys.selection, columns })
                };
                self.launch_all(List::each(&gathered).map(gather))?;
            }
        }
        Ok((smallvec![to], merged.children().to_vec()))
    }
}
