//! The numbers by which a tensor's values are scaled or shifted.

use std::sync::Arc;

use crate::error::{Error, Result};

/// One finite number for all of a tensor's values, or several for the values of each row. Making them
/// copies the numbers.
///
/// A matrix takes one for each of its columns, or for each of the table's. For any other tensor they
/// are broadcast against the shape of a row, as in NumPy. So three numbers suit images of the shape
/// `[height, width, 3]`, and the shape `[3, 1, 1]` suits images whose channels come first.
#[derive(Clone, Debug)]
pub struct Coefficients {
    values: Arc<[f64]>,
    shape: Vec<usize>,
}

/// Coefficients along a row. Each stands for `repeats` values, and after the last they start again.
pub(super) struct RowCoefficients {
    pub(super) values: Vec<f64>,
    pub(super) repeats: usize,
}

impl From<f64> for Coefficients {
    fn from(value: f64) -> Self {
        Self { values: [value].into(), shape: Vec::new() }
    }
}

impl From<&[f64]> for Coefficients {
    fn from(values: &[f64]) -> Self {
        Self { values: values.into(), shape: vec![values.len()] }
    }
}

impl From<Vec<f64>> for Coefficients {
    fn from(values: Vec<f64>) -> Self {
        values.as_slice().into()
    }
}

impl<const N: usize> From<[f64; N]> for Coefficients {
    fn from(values: [f64; N]) -> Self {
        values.as_slice().into()
    }
}

impl Coefficients {
    /// Takes numbers in row-major order.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`], unless the shape has just so many.
    pub fn with_shape(values: &[f64], shape: &[usize]) -> Result<Self> {
        if shape.iter().try_fold(1, |all: usize, &len| all.checked_mul(len)) != Some(values.len()) {
            let count = values.len();
            return Err(Error::invalid_argument(format!(
                "{count} numbers have no shape {shape:?}"
            )));
        }
        Ok(Self { values: values.into(), shape: shape.into() })
    }

    /// `option` is the name by which the caller gave them, here and below.
    pub(super) fn check_finite(&self, option: &str) -> Result<()> {
        match self.values.iter().find(|value| !value.is_finite()) {
            Some(value) => {
                Err(Error::invalid_argument(format!("`{option}` must be finite, and has {value}")))
            }
            None => Ok(()),
        }
    }

    /// Lays them along a row of a matrix, to which the table's columns give these numbers of values.
    pub(super) fn along_matrix(&self, widths: &[usize], option: &str) -> Result<RowCoefficients> {
        let width: usize = widths.iter().sum();
        let values = match self.shape[..] {
            [] | [1] => self.values.to_vec(),
            [len] if len == width => self.values.to_vec(),
            [len] if len == widths.len() => {
                let repeated = |(&value, &width)| std::iter::repeat_n(value, width);
                self.values.iter().zip(widths).flat_map(repeated).collect()
            }
            _ => {
                return Err(Error::invalid_argument(format!(
                    "`{option}` has the shape {:?}, and must be one number or one for each of the \
                     matrix's {width} columns",
                    self.shape
                )));
            }
        };
        Ok(RowCoefficients { values, repeats: 1 })
    }

    /// Broadcasts them against a row's shape.
    pub(super) fn along_row(&self, row: &[usize], option: &str) -> Result<RowCoefficients> {
        let shape = &self.shape[self.shape.iter().take_while(|&&len| len == 1).count()..];
        let axes = row.len().checked_sub(shape.len()).map(|first| &row[first..]);
        let suits =
            |axes: &&[usize]| shape.iter().zip(*axes).all(|(&own, &len)| own == 1 || own == len);
        let Some(axes) = axes.filter(suits) else {
            return Err(Error::invalid_argument(format!(
                "`{option}` has the shape {:?}, which does not broadcast to rows of the shape {row:?}",
                self.shape
            )));
        };
        // The values repeat along the last axes of length one, so only those between others are copied.
        let end = shape.iter().rposition(|&len| len != 1).map_or(0, |last| last + 1);
        let mut values = self.values.to_vec();
        let mut stride = 1;
        for (&own, &len) in shape[..end].iter().zip(axes).rev() {
            if own != len && stride > 0 {
                values = values.chunks(stride).flat_map(|chunk| chunk.repeat(len)).collect();
            }
            stride *= len;
        }
        Ok(RowCoefficients { values, repeats: axes[end..].iter().product() })
    }
}
