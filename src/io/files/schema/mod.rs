//! One schema for files that do not quite agree. It is decided from their headers alone, and nothing
//! here reads a file.

mod enums;
#[cfg(test)]
mod tests;
mod types;

use std::collections::{HashMap, HashSet};

use arrow_schema::{DataType, Field, FieldRef};

pub(super) use self::enums::has_categories_of;
use self::types::common_field;
pub(super) use self::types::{common_data_type, ticks_per_day};
use super::reader::{DictionarySize, ZONE_UNKNOWN};
use crate::column::categories_of;
use crate::io::fields::{map_children, with_keys_for};

/// A column's name, and the number of earlier fields with the same name. Fields are matched between
/// files by this key.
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
    /// The decompressed bytes of its pages, if the device can decode those.
    pub(super) page_bytes: Option<usize>,
}

/// A column's field in one file, with that file's index.
#[derive(Clone, Debug)]
pub(super) struct FieldInFile {
    pub(super) field: FieldRef,
    pub(super) file: usize,
}

/// Two fields whose values no single type can hold.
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
    /// The type from the files in which the column has no values. Writers have to guess that type,
    /// so it counts only if no file has any values.
    without_values: Widening,
    files: usize,
    is_nullable: bool,
    first_field: Option<FieldRef>,
    do_types_differ: bool,
    /// Whether any file has pages that only the host decodes, or other categories than the first file.
    needs_host: bool,
    page_bytes: usize,
    dictionaries: HashSet<DictionarySize>,
}

/// The common type of a column's fields, which is widened as each file is added.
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
            let column = &mut self.columns[position];
            let field = header.field;
            column.files += 1;
            column.is_nullable |= field.is_nullable();
            let first = column.first_field.get_or_insert_with(|| field.clone());
            column.do_types_differ |= first.data_type() != field.data_type();
            column.needs_host |= header.page_bytes.is_none() || !has_categories_of(&field, first);
            column.page_bytes = column.page_bytes.saturating_add(header.page_bytes.unwrap_or(0));
            column.dictionaries.extend(header.dictionaries);
            let widening = if header.has_only_nulls || field.data_type() == &DataType::Null {
                &mut column.without_values
            } else {
                &mut column.with_values
            };
            widening.add(FieldInFile { field, file: self.files });
        }
        self.files += 1;
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &ColumnKey> {
        self.columns.iter().map(|column| &column.key)
    }

    /// Returns whether every file has the column, and all with the same type.
    pub(super) fn is_uniform(&self, key: &ColumnKey) -> bool {
        self.column(key).is_some_and(|column| column.files == self.files && !column.do_types_differ)
    }

    /// Returns the decompressed bytes of a column's pages, if the device can decode them all to this field.
    pub(super) fn page_bytes(&self, key: &ColumnKey, field: &Field) -> Option<usize> {
        let column =
            self.column(key).filter(|column| self.is_uniform(key) && !column.needs_host)?;
        let first = column.first_field.as_ref()?;
        (first.data_type() == field.data_type() && has_categories_of(first, field))
            .then_some(column.page_bytes)
    }

    /// Returns the most values that a column's dictionary has, if the headers tell that all its rows share one.
    pub(super) fn only_dictionary_len(&self, key: &ColumnKey) -> Option<usize> {
        let dictionaries = &self.column(key).filter(|_| self.is_uniform(key))?.dictionaries;
        dictionaries.iter().next().filter(|_| dictionaries.len() == 1).map(|only| only.len)
    }

    pub(super) fn is_in_some_files_only(&self, key: &ColumnKey) -> bool {
        self.column(key).is_some_and(|column| column.files < self.files)
    }

    fn column(&self, key: &ColumnKey) -> Option<&CommonColumn> {
        self.positions.get(key).map(|&position| &self.columns[position])
    }

    /// Returns a column's common field, if any file has the column. A conflict is reported only
    /// here, so that it does not matter for columns that are not chosen.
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
            finalized(common, values).with_nullable(is_nullable || common.is_nullable())
        }))
    }
}

/// Removes the readers' own metadata from a field, and widens its keys at any depth for this many
/// values.
fn finalized(field: &Field, values: usize) -> Field {
    let mut field = match field.data_type() {
        // These types are the same in all files, and nothing converts their children.
        DataType::Union(..) | DataType::RunEndEncoded(..) => field.clone(),
        _ => map_children(field, |child| finalized(child, values)),
    };
    field.metadata_mut().remove(ZONE_UNKNOWN);
    let values = categories_of(&field).map_or(values, |categories| categories.len());
    with_keys_for(field, values)
}
