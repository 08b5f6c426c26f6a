//! Expressions, the questions that take them, and tables that grow.

use std::sync::Arc;

use pinframe::arrow_schema::{Schema, TimeUnit};
use pinframe::{DeviceBatch, Query, Reduction, Scalar, bindings};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyFloat, PyInt, PyString};
use pyo3_arrow::PyArray;

use crate::arguments::data_type;
use crate::device::Device;
use crate::failure::{CallResult, Failure};
use crate::gil::wait;
use crate::resident::Resident;

const UNITS: [(&str, TimeUnit); 4] = [
    ("s", TimeUnit::Second),
    ("ms", TimeUnit::Millisecond),
    ("us", TimeUnit::Microsecond),
    ("ns", TimeUnit::Nanosecond),
];

/// Converts a plain value, an Arrow array, or a kind and a number as `pinframe/_scalars.py` gives them.
fn scalars(given: &Bound<'_, PyAny>) -> CallResult<Vec<Scalar>> {
    let too_large = |_| Failure::Input(format!("the literal {given} has over 38 digits"));
    Ok(vec![if given.is_none() {
        Scalar::Null
    } else if given.is_instance_of::<PyBool>() {
        given.extract::<bool>()?.into()
    } else if given.is_instance_of::<PyInt>() {
        given.extract::<i128>().map_err(too_large)?.into()
    } else if given.is_instance_of::<PyFloat>() {
        given.extract::<f64>()?.into()
    } else if given.is_instance_of::<PyString>() {
        given.extract::<String>()?.into()
    } else if let Ok(bytes) = given.cast::<PyBytes>() {
        bytes.as_bytes().into()
    } else if let Ok((kind, number, scale)) = given.extract::<(String, i128, u8)>() {
        let (ticks, unit) = (number as i64, TimeUnit::Microsecond);
        match &*kind {
            "decimal" => Scalar::Decimal(number, scale),
            "date" => Scalar::Date(number as i32),
            "time" => Scalar::Time(ticks, unit),
            "duration" => Scalar::Duration(ticks, unit),
            _ => Scalar::Timestamp(ticks, unit, (kind == "instant").then(|| "UTC".into())),
        }
    } else {
        return Ok(Scalar::from_array(&given.extract::<PyArray>()?.into_inner().0)?);
    }])
}

/// Returns a plain value, or a kind, a number, its scale or unit, and a time zone.
fn plain(py: Python<'_>, scalar: Scalar) -> PyResult<Py<PyAny>> {
    let name = |unit| UNITS.iter().find(|(_, own)| *own == unit).map(|(name, _)| *name);
    match scalar {
        Scalar::Boolean(value) => value.into_py_any(py),
        Scalar::Integer(value) => value.into_py_any(py),
        Scalar::Float(value) => value.into_py_any(py),
        Scalar::Text(text) => text.into_py_any(py),
        Scalar::Bytes(bytes) => PyBytes::new(py, &bytes).into_py_any(py),
        Scalar::Decimal(digits, scale) => ("decimal", digits, scale).into_py_any(py),
        Scalar::Date(days) => ("date", days).into_py_any(py),
        Scalar::Timestamp(ticks, unit, zone) => {
            ("timestamp", ticks, name(unit), zone.as_deref()).into_py_any(py)
        }
        Scalar::Duration(ticks, unit) => ("duration", ticks, name(unit)).into_py_any(py),
        Scalar::Time(ticks, unit) => ("time", ticks, name(unit)).into_py_any(py),
        _ => Ok(py.None()),
    }
}

#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Expr(pub(crate) pinframe::Expr);

#[pymethods]
impl Expr {
    #[staticmethod]
    fn column(name: String) -> Self {
        Self(pinframe::col(name))
    }

    #[staticmethod]
    fn literal(value: Bound<'_, PyAny>) -> CallResult<Self> {
        match <[_; 1]>::try_from(scalars(&value)?) {
            Ok([scalar]) => Ok(Self(pinframe::lit(scalar))),
            Err(_) => Err(Failure::Input("a literal is one value".into())),
        }
    }

    fn unary(&self, name: &str) -> CallResult<Self> {
        let own = self.0.clone();
        Ok(Self(match name {
            "not" => !own,
            "negate" => -own,
            "is_null" => own.is_null(),
            "is_nan" => own.is_nan(),
            "abs" => own.abs(),
            "sqrt" => own.sqrt(),
            "exp" => own.exp(),
            _ => return Err(unknown(name)),
        }))
    }

    fn binary(&self, name: &str, other: &Self) -> CallResult<Self> {
        let (own, other) = (self.0.clone(), other.0.clone());
        Ok(Self(match name {
            "+" => own + other,
            "-" => own - other,
            "*" => own * other,
            "/" => own / other,
            "//" => own.floor_div(other),
            "%" => own % other,
            "**" => own.pow(other),
            "&" => own & other,
            "|" => own | other,
            "==" => own.eq(other),
            "!=" => own.neq(other),
            "<" => own.lt(other),
            "<=" => own.lt_eq(other),
            ">" => own.gt(other),
            ">=" => own.gt_eq(other),
            "fill_null" => own.fill_null(other),
            "log" => own.log(other),
            "starts_with" => own.starts_with(other),
            "ends_with" => own.ends_with(other),
            "contains" => own.contains(other),
            _ => return Err(unknown(name)),
        }))
    }

    fn with_range(&self, name: &str, start: i64, step: i64) -> Self {
        Self(bindings::with_range(&self.0, name, start, step))
    }

    fn clip(&self, lower: &Self, upper: &Self) -> Self {
        Self(self.0.clone().clip(lower.0.clone(), upper.0.clone()))
    }

    /// Returns `then` where this is true, and `otherwise` elsewhere.
    fn choose(&self, then: &Self, otherwise: &Self) -> Self {
        Self(pinframe::when(self.0.clone()).then(then.0.clone()).otherwise(otherwise.0.clone()))
    }

    fn is_in(&self, values: Vec<Bound<'_, PyAny>>) -> CallResult<Self> {
        let values = values.iter().map(scalars).collect::<CallResult<Vec<_>>>()?;
        Ok(Self(self.0.clone().is_in(values.into_iter().flatten())))
    }

    fn cast(&self, dtype: Bound<'_, PyAny>) -> CallResult<Self> {
        Ok(Self(self.0.clone().cast(data_type(&dtype)?)))
    }

    fn names(&self) -> Vec<&str> {
        self.0.column_names()
    }

    fn evaluate(&self, py: Python<'_>, rows: &Resident) -> CallResult<Resident> {
        let (field, column) = wait(py, || bindings::evaluate(&rows.device, &rows.table, &self.0))?;
        let schema = Arc::new(Schema::new([Arc::new(field.with_name(""))]));
        Ok(Resident::new(&rows.device, DeviceBatch::try_new(schema, vec![column])?.into()))
    }

    fn mask(&self, py: Python<'_>, rows: &Resident) -> CallResult<Resident> {
        Resident::of_column(
            &rows.device,
            wait(py, || bindings::mask(&rows.device, &rows.table, &self.0))?,
        )
    }

    fn top_rows(
        &self,
        py: Python<'_>,
        rows: &Resident,
        k: usize,
        are_greatest: bool,
    ) -> CallResult<Resident> {
        let top = || bindings::top_rows(&rows.device, &rows.table, k, &self.0, are_greatest);
        Resident::of_column(&rows.device, wait(py, top)?)
    }

    /// Each reduction is its name, its values, and the `ddof` of a standard deviation.
    #[staticmethod]
    fn reduce(
        py: Python<'_>,
        rows: &Resident,
        reductions: Vec<(String, Py<Self>, u8)>,
        condition: Option<&Self>,
    ) -> CallResult<Vec<Py<PyAny>>> {
        let reductions = reductions.into_iter().map(reduction).collect::<CallResult<Vec<_>>>()?;
        let query = Query::new(&rows.device, rows.table.clone());
        let answers = wait(py, || match condition {
            Some(Self(condition)) => query.reduce_where(condition, &reductions),
            None => query.reduce(&reductions),
        })?;
        Ok(answers.into_iter().map(|answer| plain(py, answer)).collect::<PyResult<_>>()?)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

fn unknown(name: &str) -> Failure {
    Failure::Input(format!("expressions have no {name:?}"))
}

fn reduction((name, values, ddof): (String, Py<Expr>, u8)) -> CallResult<Reduction> {
    let values = values.get().0.clone();
    Ok(match &*name {
        "count" => values.count(),
        "sum" => values.sum(),
        "min" => values.min(),
        "max" => values.max(),
        "mean" => values.mean(),
        "std" => values.std(ddof),
        "any" => values.any(),
        "all" => values.all(),
        _ => return Err(unknown(&name)),
    })
}

#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Growing {
    table: pinframe::GrowingTable,
    device: Device,
}

#[pymethods]
impl Growing {
    /// Makes a table without rows, which has the columns of `like`.
    #[new]
    fn new(like: &Resident) -> Self {
        let fields = like.table.schema().fields().iter();
        let fields: Vec<_> =
            fields.map(|field| field.as_ref().clone().with_nullable(true)).collect();
        Self {
            table: pinframe::GrowingTable::new(&like.device, Arc::new(Schema::new(fields))),
            device: like.device.clone(),
        }
    }

    fn append(&self, py: Python<'_>, rows: &Resident) -> CallResult<()> {
        wait(py, || self.table.append(&rows.table))
    }

    fn drop_oldest(&self, rows: usize) {
        self.table.drop_oldest(rows);
    }

    fn keep_newest(&self, rows: usize) {
        self.table.keep_newest(rows);
    }

    fn num_rows(&self) -> usize {
        self.table.num_rows()
    }

    fn snapshot(&self, py: Python<'_>) -> CallResult<Resident> {
        match self.table.snapshot() {
            empty if empty.batches().is_empty() => {
                wait(py, || Resident::empty(&self.device, empty.schema().clone()))
            }
            table => Ok(Resident::new(&self.device, table)),
        }
    }
}
