//! A table's schema, and stacking tables whose schemas agree.

use std::sync::Arc;

use pinframe::arrow_array::ffi::FFI_ArrowSchema;
use pinframe::arrow_schema::{self, Field, SchemaRef};
use pinframe::{DeviceBatch, DeviceTable, Result, bindings};
use pyo3::prelude::*;

use crate::arguments::name_of;
use crate::capsules::{Capsule, CapsuleStruct};
use crate::failure::{CallResult, Failure};
use crate::gil::wait;
use crate::host::root_field;
use crate::resident::Resident;

/// It keeps none of its table's memory alive.
#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Schema(SchemaRef);

#[pymethods]
impl Schema {
    #[new]
    fn of(rows: &Resident) -> Self {
        Self(rows.table.schema().clone())
    }

    /// Returns whether the columns have the same names and types, in the same order.
    fn matches(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.0.fields(), other.0.fields());
        let agree = |a: &Field, b: &Field| a.name() == b.name() && difference(a, b).is_none();
        ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(a, b)| agree(a, b))
    }

    fn capsule<'py>(&self, py: Python<'py>) -> CallResult<Capsule<'py>> {
        Ok(FFI_ArrowSchema::try_from(&root_field(&self.0, false))?.into_capsule(py)?)
    }
}

/// The metadata that changes what a field's values mean, and the words for it.
const TYPE_KEYS: [(&str, &str); 5] = [
    ("ARROW:extension:name", "extension types"),
    ("ARROW:extension:metadata", "parameters of their extension type"),
    ("pinframe:storage", "storage types"),
    ("_PL_ENUM_VALUES2", "Enum categories"),
    ("_PL_ENUM_VALUES", "Enum categories"),
];

/// Says how the types of two fields differ, if they do.
fn difference(first: &Field, other: &Field) -> Option<String> {
    if first.data_type() != other.data_type() {
        let (first, other) = (name_of(first.data_type()), name_of(other.data_type()));
        return Some(format!("the types {first} and {other}"));
    }
    if first.dict_is_ordered() != other.dict_is_ordered() {
        return Some("ordered and unordered categories".into());
    }
    TYPE_KEYS.into_iter().find_map(|(key, words)| {
        let [first, other] =
            [first, other].map(|field| field.metadata().get(key).map_or("", String::as_str));
        (first != other).then(|| format!("the {words} {first:.80?} and {other:.80?}"))
    })
}

/// Puts the chunks of tables with equally many columns in one table, which has the first one's names
/// and metadata. It copies no rows, and blocks only to compare ordered categories.
#[pyfunction]
pub(crate) fn one_below_another(
    py: Python<'_>,
    first: &Resident,
    rest: Vec<Py<Resident>>,
) -> CallResult<Resident> {
    let mut fields: Vec<Field> =
        first.table.schema().fields().iter().map(|field| Field::clone(field)).collect();
    for (index, other) in rest.iter().enumerate() {
        for (field, other) in fields.iter_mut().zip(other.get().table.schema().fields()) {
            if let Some(difference) = difference(field, other) {
                let (name, item) = (field.name(), index + 1);
                return Err(Failure::Input(format!(
                    "in items 0 and {item}, the column {name:?} has {difference}"
                )));
            }
            field.set_nullable(field.is_nullable() || other.is_nullable());
        }
    }
    let metadata = first.table.schema().metadata();
    let schema = Arc::new(arrow_schema::Schema::new_with_metadata(fields, metadata.clone()));
    let mut batches = Vec::new();
    for Resident { table, .. } in std::iter::once(first).chain(rest.iter().map(Py::get)) {
        if schema.fields().is_empty() {
            // Without a column, a new batch would not know its number of rows.
            batches.extend(bindings::with_metadata(table, metadata.clone().into()).into_batches());
            continue;
        }
        for batch in table.batches() {
            batches.push(DeviceBatch::try_new(schema.clone(), batch.columns().to_vec())?);
        }
    }
    let table = DeviceTable::try_new(schema, batches)?;
    wait(py, || check_orders(&first.device, &table))?;
    Ok(Resident::new(&first.device, table))
}

/// Refuses ordered categories that disagree, by joining those columns without their rows.
fn check_orders(device: &pinframe::Device, table: &DeviceTable) -> Result<()> {
    let fields = table.schema().fields();
    let ordered: Vec<_> =
        (0..fields.len()).filter(|&at| fields[at].dict_is_ordered() == Some(true)).collect();
    if ordered.is_empty() {
        return Ok(());
    }
    let columns = table.project(&ordered)?;
    let empty = columns.batches().iter().map(|batch| batch.slice(0, 0));
    device.concat(&empty.collect::<Result<Vec<_>>>()?).map(drop)
}
