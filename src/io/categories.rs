//! The categories of the ordered dictionaries that a load's filter compares. One batch may have only the first of them.

use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use arrow_schema::{Schema, SchemaRef};

use super::chunk::RowChunk;
use crate::error::Result;

/// What the rows that were read so far tell of those columns. It unites them as a whole load does: they keep their order
/// while each dictionary is the start of the longest.
#[derive(Clone)]
pub(super) struct CategoryOrders {
    /// The columns that are read. One whose dictionaries disagree has lost its order.
    pub(super) schema: SchemaRef,
    /// The position of each column that still has an order, and its longest dictionary as an array without rows.
    pub(super) longest: Vec<(usize, Option<ArrayRef>)>,
}

impl CategoryOrders {
    pub(super) fn categories(&self, position: usize) -> Option<ArrayRef> {
        let (_, longest) = self.longest.iter().find(|(own, _)| *own == position)?;
        longest.as_ref().map(|array| array.as_any_dictionary().values().clone())
    }

    /// Takes in a chunk's dictionaries, and returns whether that changed anything. `place_of` finds the chunk's column
    /// for a position in the schema.
    pub(super) fn add(
        &mut self,
        chunk: &RowChunk,
        place_of: impl Fn(usize) -> usize,
    ) -> Result<bool> {
        let mut has_grown = false;
        let mut unordered = Vec::new();
        for (position, longest) in &mut self.longest {
            let data_type = self.schema.field(*position).data_type();
            let first = chunk.rows.min(1);
            let array = chunk.columns[place_of(*position)].slice(0..first);
            let array = array.to_array(data_type, first)?;
            let new = array.as_any_dictionary().values();
            let old = longest.as_ref().map(|array| array.as_any_dictionary().values());
            if old.is_some_and(|old| !start_alike(old, new)) {
                unordered.push(*position);
            } else if new.len() > old.map_or(0, |old| old.len()) {
                *longest = Some(array.slice(0, 0));
                has_grown = true;
            }
        }
        for &position in &unordered {
            self.drop_order(position);
        }
        Ok(has_grown || !unordered.is_empty())
    }

    fn drop_order(&mut self, position: usize) {
        self.longest.retain(|(own, _)| *own != position);
        let mut fields = self.schema.fields().to_vec();
        fields[position] = self.schema.field(position).clone().with_dict_is_ordered(false).into();
        self.schema = Arc::new(Schema::new_with_metadata(fields, self.schema.metadata().clone()));
    }
}

fn start_alike(one: &ArrayRef, other: &ArrayRef) -> bool {
    let len = one.len().min(other.len());
    let [one, other] = [one, other].map(|values| values.slice(0, len).to_data());
    one.ptr_eq(&other) || one == other
}
