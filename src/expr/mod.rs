//! Expressions, from what users write to what the interpreter runs. Nothing here knows a device.
//!
//! An [`Expr`] is a tree of names and literals. [`Lowering`] checks it against a schema, and turns it into
//! *terms*: operations on integers, floats, Booleans and bytes, with every conversion written out.
//! [`Program`] puts terms in order for the interpreter, and `bounds` tells whether one can be true at all.

mod arithmetic;
#[cfg(feature = "files")]
mod bounds;
mod cast;
mod display;
mod lowering;
mod methods;
mod op;
mod program;
mod reduction;
mod scalar;
mod terms;
mod types;

use std::sync::Arc;

use arrow_schema::DataType;

#[cfg(feature = "files")]
pub(crate) use self::bounds::{ColumnBounds, may_be_true};
pub(crate) use self::lowering::{Lowering, Typed};
pub use self::methods::{Then, When, when};
pub(crate) use self::op::{Op, Opcode, Order, Value, join_words, nearest_f16};
pub(crate) use self::program::{Instruction, OperandSource, Program, Storage};
pub(crate) use self::reduction::{Accumulator, PlannedReduction};
pub use self::reduction::{Reduction, len};
pub use self::scalar::Scalar;
#[cfg(feature = "files")]
pub(crate) use self::terms::TermId;
pub(crate) use self::terms::Terms;
pub(crate) use self::types::ValueType;
#[cfg(feature = "parquet")]
pub(crate) use self::types::nanoseconds_in;
use crate::error::{Error, Result};

/// The most columns, literals and operations that an expression may have. A part that it uses twice counts
/// twice, and the values of [`Expr::is_in`] do not count.
pub const MAX_EXPRESSION_SIZE: usize = 4096;

/// A bound on the terms that one part of an expression becomes, with all its conversions and checks.
const MAX_TERMS_PER_PART: usize = 16;

/// A value for each row of a table, which a [`Query`](crate::Query) computes. It starts from [`col`], [`lit`] or
/// [`when`], and grows by operators and methods.
///
/// ```
/// use pinframe::col;
///
/// let is_late = (col("arr_delay") - col("dep_delay")).gt(30) & !col("dest").eq("LAX");
/// assert_eq!(is_late.to_string(), r#"((col("arr_delay") - col("dep_delay")) > 30) & !(col("dest") == "LAX")"#);
/// ```
///
/// Wherever an operand is expected, a plain value is a literal, a string too. No method calls a device or
/// fails: names, types and the size are checked when the expression is used. A clone shares the tree.
#[derive(Clone)]
#[must_use]
pub struct Expr(Arc<ExprNode>);

struct ExprNode {
    function: Function,
    operands: Vec<Expr>,
    size: usize,
}

#[derive(Clone)]
enum Function {
    Column(String),
    Literal(Scalar),
    RowNumber,
    /// This stands for a tree past the limit. Keeping that would let its depth overflow the stack as it is dropped.
    TooLarge,
    Arithmetic(Arithmetic),
    /// It is true for the orders in this set of [`Order`]'s flags.
    Compare(u8),
    /// This has the name of its method.
    Named(Method),
    IsIn(Vec<Scalar>),
    Cast(DataType),
    /// Its operands are a condition, the value where that is true, and the value elsewhere.
    When,
}

#[derive(Clone, Copy, PartialEq)]
enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    FloorDivide,
    Modulo,
    Power,
}

#[derive(Clone, Copy, PartialEq)]
enum Method {
    And,
    Or,
    Not,
    Negate,
    IsNull,
    IsNan,
    FillNull,
    Abs,
    Sqrt,
    Log,
    Exp,
    Clip,
    StartsWith,
    EndsWith,
    Contains,
}

/// Returns the column of this name.
pub fn col(name: impl Into<String>) -> Expr {
    Expr::new(Function::Column(name.into()), [])
}

/// Returns the same value for every row. A number takes the type of what it is combined with, where that holds it.
pub fn lit(value: impl Into<Scalar>) -> Expr {
    Expr::new(Function::Literal(value.into()), [])
}

impl<T: Into<Scalar>> From<T> for Expr {
    fn from(value: T) -> Self {
        lit(value)
    }
}

impl Expr {
    fn new(function: Function, operands: impl Into<Vec<Self>>) -> Self {
        let operands = operands.into();
        let node = match 1 + operands.iter().map(|operand| operand.0.size).sum::<usize>() {
            size @ ..=MAX_EXPRESSION_SIZE => ExprNode { function, operands, size },
            _ => ExprNode {
                function: Function::TooLarge,
                operands: Vec::new(),
                size: MAX_EXPRESSION_SIZE,
            },
        };
        Self(Arc::new(node))
    }

    /// Returns the number by which errors name each row.
    pub(crate) fn row_number() -> Self {
        Self::new(Function::RowNumber, [])
    }

    /// Returns it with another expression in place of a column.
    #[cfg(feature = "bindings")]
    pub(crate) fn replacing(&self, name: &str, replacement: &Self) -> Self {
        let mut done: Vec<Self> = Vec::new();
        for part in self.parts() {
            let operands = done.split_off(done.len() - part.0.operands.len());
            done.push(match part.column_name() {
                Some(own) if own == name => replacement.clone(),
                _ if operands.is_empty() => part.clone(),
                _ => Self::new(part.0.function.clone(), operands),
            });
        }
        done.swap_remove(0)
    }

    /// Returns the names of the columns that it reads, sorted and each once.
    pub fn column_names(&self) -> Vec<&str> {
        let mut names: Vec<_> = self.parts().into_iter().filter_map(Self::column_name).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// Returns the name of an expression that is just a column.
    pub(crate) fn column_name(&self) -> Option<&str> {
        match &self.0.function {
            Function::Column(name) => Some(name),
            _ => None,
        }
    }

    /// Returns every part, each after its operands. A chain of `|` is as deep as it is long, so nothing recurses.
    fn parts(&self) -> Vec<&Self> {
        let mut parts = Vec::new();
        let mut unvisited = vec![self];
        while let Some(part) = unvisited.pop() {
            parts.push(part);
            unvisited.extend(&part.0.operands);
        }
        parts.reverse();
        parts
    }

    /// Returns the error for a value of it that no type holds. A total has no row.
    pub(crate) fn overflow(&self, row: Option<usize>) -> Error {
        Error::Overflow { expression: self.to_string(), row }
    }

    fn check_size(&self) -> Result<()> {
        match self.0.function {
            Function::TooLarge => Err(Error::ExpressionTooLarge { limit: MAX_EXPRESSION_SIZE }),
            _ => Ok(()),
        }
    }
}
