//! One schema for files that do not quite agree. It is decided from their headers alone, and nothing
//! here reads a file.

mod enums;
#[cfg(test)]
mod tests;
mod types;

use std::collections::{HashMap, HashSet};

use arrow_schema::{DataType, Field, FieldRef};

pub(crate) use self::enums::categories_of;
pub(super) use self::enums::has_categories_of;
use self::types::common_field;
pub(super) use self::types::{common_data_type, ticks_per_day};
use super::reader::{DictionarySize, ZONE_UNKNOWN};
use crate::io::fields::{map_children, with_keys_for};

/// A name, and how many fields before it have that name too. Fields are matched by this.
pub(super) type ColumnKey = (String, usize);

pub(super) fn keys_of<'a>(fields: impl IntoIterator<Item = &'a FieldRef>) -> Vec<ColumnKey> {
    let mut counts = HashMap::<&str, usize>::new();
    let key = |field: &'a FieldRef| {
        let count = counts.entry(field.name()).or_default();
        *count += 1;
        (field.name().clone(), *count - 1)
    };
    fields.into_iter().map(key).collect()
}

/// What one file's headers say of a column.
pub(super) struct ColumnHeader {
    pub(super) field: FieldRef,
    pub(super) has_only_nulls: bool,
    pub(super) dictionaries: Vec<DictionarySize>,
}

/// A column's field in the file at some position.
#[derive(Clone, Debug)]
pub(super) struct FieldInFile {
    pub(super) field: FieldRef,
    pub(super) file: usize,
}

/// No type holds the values of both.
#[derive(Clone, Debug)]
pub(super) struct Conflict(pub(super) FieldInFile, pub(super) FieldInFile);

/// The columns of the files that were added, in the order of their first appearance.
#[derive(Default)]
pub(super) struct CommonSchema {
    columns: Vec<CommonColumn>,
    positions: HashMap<ColumnKey, usize>,
    files: usize,
}

#[derive(Default)]
struct CommonColumn {
    key: ColumnKey,
    with_values: Widening,
    /// Writers have to guess the type of a column without values, so that counts only if no file has any.
    without_values: Widening,
    files: usize,
    is_nullable: bool,
    first_type: Option<DataType>,
    do_types_differ: bool,
    dictionaries: HashSet<DictionarySize>,
}

#[derive(Default)]
struct Widening {
    common: Option<Field>,
    /// The fields that changed the common type, one of which a conflict names.
    steps: Vec<FieldInFile>,
    conflict: Option<Conflict>,
}

impl Widening {
    fn add(&mut self, new: FieldInFile) {
        let widened = match &self.common {
            Some(common) => common_field(common, &new.field),
            None => Some(Field::clone(&new.field)),
        };
        let Some(widened) = widened else {
            let culprit =
                self.steps.iter().find(|it| common_field(&it.field, &new.field).is_none());
            let conflict = culprit.or(self.steps.last()).map(|it| Conflict(it.clone(), new));
            self.conflict = self.conflict.take().or(conflict);
            return;
        };
        if self.common.as_ref().is_none_or(|common| common.data_type() != widened.data_type()) {
            self.steps.push(new);
        }
        self.common = Some(widened);
    }
}

impl CommonSchema {
    pub(super) fn add_file(&mut self, columns: Vec<ColumnHeader>) {
        for (key, header) in keys_of(columns.iter().map(|it| &it.field)).into_iter().zip(columns) {
            let position = *self.positions.entry(key).or_insert_with_key(|key| {
                self.columns.push(CommonColumn { key: key.clone(), ..CommonColumn::default() });
                self.columns.len() - 1
            });
            let (column, field) = (&mut self.columns[position], header.field);
            column.files += 1;
            column.is_nullable |= field.is_nullable();
            let first_type = column.first_type.get_or_insert_with(|| field.data_type().clone());
            column.do_types_differ |= first_type != field.data_type();
            column.dictionaries.extend(header.dictionaries);
            let widening = match header.has_only_nulls || field.data_type() == &DataType::Null {
                true => &mut column.without_values,
                false => &mut column.with_values,
            };
            widening.add(FieldInFile { field, file: self.files });
        }
        self.files += 1;
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &ColumnKey> {
        self.columns.iter().map(|column| &column.key)
    }

    /// Whether every file has the column, and all with one type.
    pub(super) fn is_uniform(&self, key: &ColumnKey) -> bool {
        self.column(key).is_some_and(|column| column.files == self.files && !column.do_types_differ)
    }

    pub(super) fn is_in_some_files_only(&self, key: &ColumnKey) -> bool {
        self.column(key).is_some_and(|column| column.files < self.files)
    }

    fn column(&self, key: &ColumnKey) -> Option<&CommonColumn> {
        self.positions.get(key).map(|&position| &self.columns[position])
    }

    /// A column's field, if any file has it. A conflict matters only to those who ask for its column.
    pub(super) fn field(&self, key: &ColumnKey) -> Result<Option<Field>, Conflict> {
        let Some(column) = self.column(key) else {
            return Ok(None);
        };
        if let Some(conflict) = &column.with_values.conflict {
            return Err(conflict.clone());
        }
        let values = column.dictionaries.iter().map(|it| it.len).fold(0, usize::saturating_add);
        let common = column.with_values.common.as_ref().or(column.without_values.common.as_ref());
        let is_nullable = column.is_nullable || column.files < self.files;
        Ok(common.map(|common| {
            settled(common, values).with_nullable(is_nullable || common.is_nullable())
        }))
    }
}

/// The field without the readers' marks, and with keys for this many values at any depth.
fn settled(field: &Field, values: usize) -> Field {
    let mut field = match field.data_type() {
        // These are the same in all files, and nothing converts what they hold.
        DataType::Union(..) | DataType::RunEndEncoded(..) => field.clone(),
        _ => map_children(field, |child| settled(child, values)),
    };
    field.metadata_mut().remove(ZONE_UNKNOWN);
    let values = categories_of(&field).map_or(values, |categories| categories.len());
    with_keys_for(field, values)
}
