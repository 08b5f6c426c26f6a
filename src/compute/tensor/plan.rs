//! Checking a spec against its columns' fields, and settling the tensor's type and constants.

use arrow_schema::{DataType, Field, Fields};

use super::coefficients::RowCoefficients;
use super::row_type::{RowType, ValueKind, list_of};
use super::spec::TensorKind;
use super::{Coefficients, TensorSpec, TensorType};
use crate::column::{check_no_extension, extension_of};
use crate::compute::cast::always_fits;
use crate::compute::kernels::{Number, Type};
use crate::compute::{Exactness, FillValue};
use crate::error::{Error, Result};

/// All that is known about a tensor before any row is seen. Constants are the bits of its type.
pub(super) struct TensorPlan<'a> {
    pub(super) spec: &'a TensorSpec,
    pub(super) tensor_type: TensorType,
    /// The columns whose values the tensor has. Codes, lengths and offsets have none.
    pub(super) sources: Vec<RowType>,
    pub(super) exactness: Exactness,
    /// Without this, a null is an error.
    pub(super) if_null: Option<u64>,
    /// Without this, an unknown category is an error.
    pub(super) if_unknown: Option<u64>,
    pub(super) padding: u64,
}

impl<'a> TensorPlan<'a> {
    /// Takes the fields of the spec's columns.
    pub(super) fn new(spec: &'a TensorSpec, fields: &Fields) -> Result<Self> {
        check_options(spec)?;
        for field in fields {
            check_field(&spec.kind, field)?;
        }
        let (sources, tensor_type) = if has_values(&spec.kind) {
            let sources = fields.iter().map(|it| RowType::of(it)).collect::<Result<Vec<_>>>()?;
            let tensor_type = spec.dtype.map_or_else(|| common_type(spec, &sources), Ok)?;
            for (source, field) in sources.iter().zip(fields) {
                check_values(spec, source.values, field, tensor_type)?;
            }
            (sources, tensor_type)
        } else {
            (Vec::new(), spec.dtype.unwrap_or(TensorType::Int64))
        };

        let bits = |value: &FillValue, role: &str| bits_of(value, tensor_type, role, fields);
        let nan = tensor_type.is_float().then(|| FillValue::from(f64::NAN));
        let fill = spec.fill.as_ref().or(nan.as_ref());
        let rounds = spec.lossy == Some(true) || is_scaled(spec);
        let plan = Self {
            spec,
            tensor_type,
            sources,
            exactness: if rounds { Exactness::Lossy } else { Exactness::Checked },
            if_null: fill.map(|it| bits(it, "fill the nulls")).transpose()?,
            if_unknown: spec.unknown.map(|it| bits(&it.into(), "be a code")).transpose()?,
            padding: match &spec.kind {
                TensorKind::Padded { value, .. } => bits(value, "pad the lists")?,
                _ => 0,
            },
        };
        if let TensorKind::CodesIn(categories) = &spec.kind {
            check_holds_codes(tensor_type, categories.len())?;
        }
        if let Some(shapes) = plan.known_shapes() {
            for (source, shape) in plan.sources.iter().zip(&shapes) {
                row_width(shape, &source.name)?;
            }
            plan.coefficients(&shapes)?;
        }
        Ok(plan)
    }

    pub(super) fn is_matrix(&self) -> bool {
        matches!(self.spec.kind, TensorKind::Matrix)
    }

    /// Returns the shape of each source's rows, if their types and the spec tell all of them.
    fn known_shapes(&self) -> Option<Vec<Vec<usize>>> {
        let shape_of = |source: &RowType| {
            let mut levels = source.levels.clone();
            match self.spec.kind {
                TensorKind::Padded { length, .. } => levels[0] = length.map(|it| vec![it]),
                TensorKind::Items => levels[0] = Some(Vec::new()),
                _ => {}
            }
            Some(levels.into_iter().collect::<Option<Vec<_>>>()?.concat())
        };
        self.sources.iter().map(shape_of).collect()
    }

    pub(super) fn known_row_shape(&self) -> Option<Vec<usize>> {
        self.known_shapes().map(|shapes| self.row_shape(&shapes))
    }

    /// Returns the shape of the tensor's rows, given that of each source's.
    pub(super) fn row_shape(&self, shapes: &[Vec<usize>]) -> Vec<usize> {
        if self.is_matrix() { vec![widths(shapes).iter().sum()] } else { shapes.concat() }
    }

    /// Returns the scales and the shifts along a row, if the spec has either.
    pub(super) fn coefficients(
        &self,
        shapes: &[Vec<usize>],
    ) -> Result<Option<[RowCoefficients; 2]>> {
        if !is_scaled(self.spec) {
            return Ok(None);
        }
        let along = |given: &Option<Coefficients>, neutral: f64, option| match given {
            None => Ok(RowCoefficients { values: vec![neutral], repeats: 1 }),
            Some(given) if self.is_matrix() => given.along_matrix(&widths(shapes), option),
            Some(given) => given.along_row(&shapes[0], option),
        };
        // Adding a positive zero would change a negative one.
        Ok(Some([along(&self.spec.scale, 1.0, "scale")?, along(&self.spec.shift, -0.0, "shift")?]))
    }
}

/// Returns the number of values in a row of this shape, which kernels count in 32 bits.
pub(super) fn row_width(shape: &[usize], name: &str) -> Result<usize> {
    // An empty dimension must not hide one that is too long.
    let most = shape.iter().fold(1, |all: usize, &len| all.saturating_mul(len.max(1)));
    if most > i32::MAX as usize {
        let reason =
            format!("a tensor's row has fewer than 2^31 values, and not the shape {shape:?}");
        return Err(Error::TooLarge { column: name.into(), reason });
    }
    Ok(shape.iter().product())
}

fn widths(shapes: &[Vec<usize>]) -> Vec<usize> {
    shapes.iter().map(|shape| shape.iter().product()).collect()
}

fn has_values(kind: &TensorKind) -> bool {
    use TensorKind::*;
    matches!(kind, Column | Matrix | Padded { .. } | Items)
}

fn is_scaled(spec: &TensorSpec) -> bool {
    spec.scale.is_some() || spec.shift.is_some()
}

fn check_options(spec: &TensorSpec) -> Result<()> {
    use TensorKind::*;
    let kind = &spec.kind;
    let is_integer_type = spec.dtype.is_some_and(|dtype| !dtype.is_float());
    let rules = [
        (is_scaled(spec) && !has_values(kind), "codes, lengths and offsets take no scale or shift"),
        (is_scaled(spec) && is_integer_type, "a tensor that is scaled or shifted has a float type"),
        (
            spec.lossy == Some(true) && !has_values(kind),
            "codes, lengths and offsets cannot be lossy",
        ),
        (
            spec.dtype == Some(TensorType::Bool) && !has_values(kind),
            "codes, lengths and offsets cannot be Booleans",
        ),
        (
            spec.fill.is_some() && matches!(kind, Lengths | Offsets),
            "lengths and offsets take no fill",
        ),
        (
            spec.unknown.is_some() && !matches!(kind, CodesIn(_)),
            "only codes in a list of categories take a code for the unknown",
        ),
        (spec.includes_end && !matches!(kind, Offsets), "only offsets have an end to include"),
    ];
    if let Some((_, rule)) = rules.into_iter().find(|&(is_broken, _)| is_broken) {
        return Err(Error::invalid_argument(rule));
    }
    spec.scale.iter().try_for_each(|scale| scale.check_finite("scale"))?;
    spec.shift.iter().try_for_each(|shift| shift.check_finite("shift"))
}

fn check_field(kind: &TensorKind, field: &Field) -> Result<()> {
    let (name, data_type) = (field.name(), field.data_type());
    let expected = match kind {
        TensorKind::Column | TensorKind::Matrix => None,
        // The positions of categories mean the same whatever their type.
        TensorKind::OwnCodes(_) if matches!(data_type, DataType::Dictionary(..)) => return Ok(()),
        TensorKind::OwnCodes(_) => Some("a dictionary or an Enum, or else a list of categories"),
        TensorKind::CodesIn(categories) => categories.expected_instead_of(data_type),
        _ => list_of(data_type).is_none().then_some("lists"),
    };
    check_no_extension(name, data_type, extension_of(field, []))?;
    expected.map_or(Ok(()), |expected| Err(Error::wrong_type(name, data_type, expected)))
}

fn check_values(spec: &TensorSpec, values: ValueKind, field: &Field, to: TensorType) -> Result<()> {
    let expected = match values {
        ValueKind::Numbers(Type::Bit) | ValueKind::Nulls => return Ok(()),
        ValueKind::Times(_) if spec.dtype.is_none() => {
            "numbers; with a `dtype`, dates, times and durations give their integers"
        }
        ValueKind::Decimals if spec.dtype.is_none() || !to.is_float() => {
            "numbers; with a float `dtype`, decimals give floats"
        }
        _ if to == TensorType::Bool => "Booleans for a tensor of Booleans",
        _ => return Ok(()),
    };
    Err(Error::wrong_type(field.name(), field.data_type(), expected))
}

/// Chooses the type of a tensor whose spec names none.
fn common_type(spec: &TensorSpec, sources: &[RowType]) -> Result<TensorType> {
    let mut types = Vec::new();
    for source in sources {
        if let ValueKind::Numbers(own) = source.values
            && !types.contains(&own)
        {
            types.push(own);
        }
    }
    let holds_all = |&to: &Type| {
        types.iter().all(|&from| from == to || to != Type::Bit && always_fits(from, to))
    };
    let common = match types.iter().copied().find(holds_all) {
        Some(common) => TensorType::of_numbers(common),
        None if types.is_empty() => {
            let of_fill = spec.fill.as_ref().and_then(|fill| TensorType::of(&fill.own_type()));
            of_fill.unwrap_or(TensorType::Float64)
        }
        None if is_scaled(spec) && types.contains(&Type::F64) => TensorType::Float64,
        None if is_scaled(spec) => TensorType::Float32,
        None => {
            let types: Vec<_> = types.iter().copied().map(TensorType::of_numbers).collect();
            return Err(Error::invalid_argument(format!(
                "none of the columns' types {types:?} holds all the others; give the matrix a `dtype`"
            )));
        }
    };
    Ok(if is_scaled(spec) && !common.is_float() { TensorType::Float32 } else { common })
}

/// Returns a constant in a tensor's type. `role` says what the constant is to do.
fn bits_of(value: &FillValue, to: TensorType, role: &str, fields: &Fields) -> Result<u64> {
    let numbers = to.numbers();
    let suits = |&number: &Number| match number {
        _ if to == TensorType::Bool => number.fits(numbers) && number.to_bits(numbers) <= 1,
        Number::Float(float) if to.is_float() => {
            let rounded = Number::from_bits(number.to_bits(numbers), numbers);
            !float.is_finite() || matches!(rounded, Number::Float(it) if it.is_finite())
        }
        _ => number.fits(numbers),
    };
    value.to_number().filter(suits).map(|number| number.to_bits(numbers)).ok_or_else(|| {
        let place = match &fields[..] {
            [only] if !only.name().is_empty() => format!(" from column {:?}", only.name()),
            _ => String::new(),
        };
        Error::invalid_argument(format!(
            "{} cannot {role} of a tensor of {to:?}{place}",
            value.in_words()
        ))
    })
}

fn check_holds_codes(to: TensorType, count: usize) -> Result<()> {
    // A float type that holds two neighbouring integers holds all the smaller ones.
    let fits = |back| Number::Integer(count.saturating_sub(back) as i128).fits(to.numbers());
    if fits(1) && fits(2) {
        return Ok(());
    }
    Err(Error::invalid_argument(format!("{to:?} cannot hold the codes of {count} categories")))
}
