//! What netCDF, MATLAB and pandas say in attributes about the objects that they keep in HDF5.

use rust_hdf5::{H5Dataset, H5Group};

use crate::io::files::{FileResult, Problem};

const BARE_DIMENSION: &str = "This is a netCDF dimension but not a netCDF variable";

/// netCDF gives most variables one of these attributes, and newer files `_NCProperties`.
const VARIABLE_MARKS: [&str; 2] = ["_Netcdf4Coordinates", "_Netcdf4Dimid"];

/// netCDF puts this before the name of a variable if a dimension has that name too.
const RENAMED_VARIABLE: &str = "_nc4_non_coord_";

/// The classes whose datasets hold their values. Others hold codes, or handles of objects.
const MATLAB_NUMBERS: [&str; 11] = [
    "double", "single", "logical", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32",
    "uint64",
];

/// Groups whose datasets are no columns, by the attribute that marks them.
const ENCODED_GROUPS: [(&str, &str); 2] = [
    ("pandas_type", "is in pandas' own layout; read it with `pandas.read_hdf`"),
    ("MATLAB_sparse", "is a sparse matrix of MATLAB's"),
];

pub(super) fn text_attribute(dataset: &H5Dataset, name: &str) -> Option<String> {
    dataset.attr(name).and_then(|attribute| attribute.read_string()).ok()
}

pub(super) fn is_netcdf(dataset: &H5Dataset) -> FileResult<bool> {
    let names = dataset.attr_names()?;
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    // Older versions leave only dimension scales, which other writers use too.
    let has_own_attributes = ["_FillValue", "missing_value", "scale_factor"].into_iter().any(has);
    Ok(VARIABLE_MARKS.into_iter().any(has)
        || (has("DIMENSION_LIST") && has_own_attributes)
        || dataset.file().attr("_NCProperties").is_ok())
}

/// netCDF keeps a dimension that has no variable as a dataset that is never written.
pub(super) fn is_bare_dimension(dataset: &H5Dataset) -> bool {
    text_attribute(dataset, "NAME").is_some_and(|name| name.starts_with(BARE_DIMENSION))
}

/// The CF conventions store a time as a count since a date that each file may choose.
pub(super) fn time_units(dataset: &H5Dataset) -> Option<String> {
    text_attribute(dataset, "units").filter(|units| units.contains(" since "))
}

pub(super) fn column_name(path: &str) -> &str {
    let name = path.rsplit('/').next().unwrap_or(path);
    name.strip_prefix(RENAMED_VARIABLE).unwrap_or(name)
}

pub(super) fn check_group(group: &H5Group, path: &str) -> FileResult<()> {
    let attributes = group.attr_names()?;
    match ENCODED_GROUPS.iter().find(|(mark, _)| attributes.iter().any(|name| name == mark)) {
        Some((_, what)) => Err(Problem::Unsupported(format!("{path} {what}"))),
        None => Ok(()),
    }
}

/// Refuses a dataset whose numbers are not the values that were saved.
pub(super) fn check_dataset(dataset: &H5Dataset, path: &str) -> FileResult<()> {
    let what = match text_attribute(dataset, "MATLAB_class") {
        None => return Ok(()),
        // The dataset of an empty array holds the array's shape.
        Some(_) if dataset.attr("MATLAB_empty").is_ok() => "an empty array of MATLAB's".into(),
        Some(class) if MATLAB_NUMBERS.contains(&class.as_str()) => return Ok(()),
        Some(class) => format!("of MATLAB's class {class:.40}"),
    };
    Err(Problem::Unsupported(format!("{path} is {what}; leave it out or convert it")))
}
