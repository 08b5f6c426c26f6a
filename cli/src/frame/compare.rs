//! Checks that the frame that came back is the frame that was sent.
//!
//! Polars' equality of frames overlooks dtypes, so they are compared first. To it, all NaNs are
//! equal, and so are both zeros.

use std::iter::zip;

use pinframe::polars::prelude::{Column, DataFrame};

use crate::contain;

/// Describes the first difference, if there is one.
pub(crate) fn difference(sent: &DataFrame, returned: &DataFrame) -> Option<String> {
    if sent.shape() != returned.shape() {
        return Some(format!("its shape is {:?} instead of {:?}", returned.shape(), sent.shape()));
    }
    zip(sent.columns(), returned.columns()).find_map(|(ours, theirs)| {
        let difference = column_difference(ours, theirs)?;
        Some(format!("column {:?} {difference}", ours.name().as_str()))
    })
}

fn column_difference(ours: &Column, theirs: &Column) -> Option<String> {
    if ours.name() != theirs.name() {
        return Some(format!("is now called {:?}", theirs.name().as_str()));
    }
    if ours.dtype() != theirs.dtype() {
        return Some(format!("is {:?} instead of {:?}", theirs.dtype(), ours.dtype()));
    }
    match contain::catch_panic(|| ours.equals_missing(theirs)) {
        Some(true) => None,
        Some(false) => Some("has other values".into()),
        None => Some("cannot be compared by Polars".into()),
    }
}

#[cfg(test)]
mod tests {
    use pinframe::polars::prelude::{DataType, NamedFrom, Series};

    use super::*;

    const VALUES: [Option<f64>; 3] = [Some(1.0), None, Some(f64::NAN)];

    fn compare(returned: Series) -> Option<String> {
        difference(&Series::new("x".into(), VALUES).into_frame(), &returned.into_frame())
    }

    #[test]
    fn nulls_and_nans_equal_only_themselves() {
        assert_eq!(compare(Series::new("x".into(), VALUES)), None);
        for (a, b) in [(0, 1), (0, 2), (1, 2)] {
            let mut values = VALUES;
            values.swap(a, b);
            let found = compare(Series::new("x".into(), values));
            assert_eq!(found.as_deref(), Some("column \"x\" has other values"));
        }
    }

    #[test]
    fn notices_another_shape_name_or_dtype() {
        let series = Series::new("x".into(), VALUES);
        for (returned, expected) in [
            (series.slice(0, 2), "its shape is (2, 1) instead of (3, 1)"),
            (series.cast(&DataType::Float32).unwrap(), "is Float32 instead of Float64"),
            (series.with_name("y".into()), "is now called \"y\""),
        ] {
            let found = compare(returned).unwrap();
            assert!(found.ends_with(expected), "{found}");
        }
    }
}
