//! The operators and methods that build expressions.

use std::ops;

use arrow_schema::DataType;

use super::{Arithmetic, Expr, Function, Method, Order, Scalar, lit};

macro_rules! binary_operators {
    ($($operator:ident $method:ident $function:expr;)*) => {$(
        impl<T: Into<Expr>> ops::$operator<T> for Expr {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                Self::new($function, [self, other.into()])
            }
        }
    )*};
}

binary_operators! {
    Add add Function::Arithmetic(Arithmetic::Add);
    Sub sub Function::Arithmetic(Arithmetic::Subtract);
    Mul mul Function::Arithmetic(Arithmetic::Multiply);
    Div div Function::Arithmetic(Arithmetic::Divide);
    Rem rem Function::Arithmetic(Arithmetic::Modulo);
    BitAnd bitand Function::Named(Method::And);
    BitOr bitor Function::Named(Method::Or);
}

impl ops::Not for Expr {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(Method::Not)
    }
}

impl ops::Neg for Expr {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Method::Negate)
    }
}

/// A null operand gives a null, unless a method says otherwise. `/` divides integers as floats, and `%` has the
/// divisor's sign. NaN equals itself, and is greater than any other float.
impl Expr {
    fn unary(self, method: Method) -> Self {
        Self::new(Function::Named(method), [self])
    }

    fn binary(self, method: Method, other: impl Into<Self>) -> Self {
        Self::new(Function::Named(method), [self, other.into()])
    }

    fn compare(self, orders: u8, other: impl Into<Self>) -> Self {
        Self::new(Function::Compare(orders), [self, other.into()])
    }

    /// Returns whether it equals the other.
    pub fn eq(self, other: impl Into<Self>) -> Self {
        self.compare(Order::EQUAL, other)
    }

    /// Returns whether it differs from the other.
    pub fn neq(self, other: impl Into<Self>) -> Self {
        self.compare(Order::LESS | Order::GREATER, other)
    }

    /// Returns whether it is less than the other.
    pub fn lt(self, other: impl Into<Self>) -> Self {
        self.compare(Order::LESS, other)
    }

    /// Returns whether it is at most the other.
    pub fn lt_eq(self, other: impl Into<Self>) -> Self {
        self.compare(Order::LESS | Order::EQUAL, other)
    }

    /// Returns whether it is greater than the other.
    pub fn gt(self, other: impl Into<Self>) -> Self {
        self.compare(Order::GREATER, other)
    }

    /// Returns whether it is at least the other.
    pub fn gt_eq(self, other: impl Into<Self>) -> Self {
        self.compare(Order::GREATER | Order::EQUAL, other)
    }

    /// Returns whether it lies between the bounds, both included.
    pub fn is_between(self, lower: impl Into<Self>, upper: impl Into<Self>) -> Self {
        self.clone().gt_eq(lower) & self.lt_eq(upper)
    }

    /// Returns whether it is exactly one of the values. A null among those matches nothing.
    pub fn is_in(self, values: impl IntoIterator<Item: Into<Scalar>>) -> Self {
        Self::new(Function::IsIn(values.into_iter().map(Into::into).collect()), [self])
    }

    /// Returns whether it is null, and is never null itself. It also takes lists, structs and extension types.
    pub fn is_null(self) -> Self {
        self.unary(Method::IsNull)
    }

    /// Returns the opposite of [`Expr::is_null`].
    pub fn is_not_null(self) -> Self {
        !self.is_null()
    }

    /// Returns whether it is NaN.
    pub fn is_nan(self) -> Self {
        self.unary(Method::IsNan)
    }

    /// Returns the other where it is null, in a type that holds both.
    pub fn fill_null(self, other: impl Into<Self>) -> Self {
        self.binary(Method::FillNull, other)
    }

    /// Divides and rounds down. An integer divided by zero is null, as with `%`.
    pub fn floor_div(self, divisor: impl Into<Self>) -> Self {
        Self::new(Function::Arithmetic(Arithmetic::FloorDivide), [self, divisor.into()])
    }

    /// Raises it to a power. Two integers give an integer, and a negative exponent then overflows.
    pub fn pow(self, exponent: impl Into<Self>) -> Self {
        Self::new(Function::Arithmetic(Arithmetic::Power), [self, exponent.into()])
    }

    /// Returns its absolute value.
    pub fn abs(self) -> Self {
        self.unary(Method::Abs)
    }

    /// Returns its square root, as a float.
    pub fn sqrt(self) -> Self {
        self.unary(Method::Sqrt)
    }

    /// Returns its logarithm to a base such as [`E`](std::f64::consts::E), as a float.
    pub fn log(self, base: impl Into<Self>) -> Self {
        self.binary(Method::Log, base)
    }

    /// Returns e to its power, as a float.
    pub fn exp(self) -> Self {
        self.unary(Method::Exp)
    }

    /// Moves it between the bounds, and keeps its type. A null bound, such as [`Scalar::Null`], does not limit it.
    /// Where the bounds cross, a value below the lower one gets that, and any other the upper one.
    pub fn clip(self, lower: impl Into<Self>, upper: impl Into<Self>) -> Self {
        Self::new(Function::Named(Method::Clip), [self, lower.into(), upper.into()])
    }

    /// Converts between Booleans, numbers, decimals and times. A float becomes an integer by truncating, and a
    /// decimal rounds to the nearest even digit. A value outside the new type's range overflows.
    pub fn cast(self, data_type: DataType) -> Self {
        Self::new(Function::Cast(data_type), [self])
    }

    /// Returns whether its text or bytes start with the other's.
    pub fn starts_with(self, prefix: impl Into<Self>) -> Self {
        self.binary(Method::StartsWith, prefix)
    }

    /// Returns whether its text or bytes end with the other's.
    pub fn ends_with(self, suffix: impl Into<Self>) -> Self {
        self.binary(Method::EndsWith, suffix)
    }

    /// Returns whether its text or bytes contain the other's, which are not a pattern.
    pub fn contains(self, part: impl Into<Self>) -> Self {
        self.binary(Method::Contains, part)
    }
}

/// Starts a choice: `when(a).then(x).when(b).then(y).otherwise(z)`. Each row gets the value of the first condition
/// that is true for it.
pub fn when(condition: impl Into<Expr>) -> When {
    When { earlier: Vec::new(), condition: condition.into() }
}

/// A choice whose last condition has no value yet; see [`when`].
#[derive(Clone, Debug)]
#[must_use]
pub struct When {
    earlier: Vec<(Expr, Expr)>,
    condition: Expr,
}

/// A choice that can get more conditions; see [`when`]. As an [`Expr`], it is null where none is true.
#[derive(Clone, Debug)]
#[must_use]
pub struct Then(Vec<(Expr, Expr)>);

impl When {
    /// Gives the value for the last condition.
    pub fn then(mut self, value: impl Into<Expr>) -> Then {
        self.earlier.push((self.condition, value.into()));
        Then(self.earlier)
    }
}

impl Then {
    /// Adds a condition for the rows that are left.
    pub fn when(self, condition: impl Into<Expr>) -> When {
        When { earlier: self.0, condition: condition.into() }
    }

    /// Gives the value for the rows that are left.
    pub fn otherwise(self, value: impl Into<Expr>) -> Expr {
        let choose = |rest, (condition, value)| Expr::new(Function::When, [condition, value, rest]);
        self.0.into_iter().rfold(value.into(), choose)
    }
}

impl From<Then> for Expr {
    fn from(choice: Then) -> Self {
        choice.otherwise(lit(Scalar::Null))
    }
}
