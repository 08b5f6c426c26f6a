//! Expressions as text, for messages. A large one is cut short.

use std::fmt;

use super::{Arithmetic, Expr, Function, Method, Order};
use crate::tuning::eval::SHOWN_EXPRESSION_DEPTH;

impl Arithmetic {
    pub(super) fn symbol(self) -> &'static str {
        match self {
            Self::Add => "+",
            Self::Subtract => "-",
            Self::Multiply => "*",
            Self::Divide => "/",
            Self::FloorDivide => "//",
            Self::Modulo => "%",
            Self::Power => "**",
        }
    }
}

impl Method {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::And => "&",
            Self::Or => "|",
            Self::Not => "!",
            Self::Negate => "-",
            Self::IsNull => "is_null",
            Self::IsNan => "is_nan",
            Self::FillNull => "fill_null",
            Self::Abs => "abs",
            Self::Sqrt => "sqrt",
            Self::Log => "log",
            Self::Exp => "exp",
            Self::Clip => "clip",
            Self::StartsWith => "starts_with",
            Self::EndsWith => "ends_with",
            Self::Contains => "contains",
        }
    }
}

impl Function {
    /// Returns the symbol of an operator that stands between its operands.
    fn infix(&self) -> Option<&'static str> {
        Some(match *self {
            Self::Arithmetic(arithmetic) => arithmetic.symbol(),
            Self::Named(method @ (Method::And | Method::Or)) => method.name(),
            Self::Compare(Order::LESS) => "<",
            Self::Compare(Order::EQUAL) => "==",
            Self::Compare(Order::GREATER) => ">",
            Self::Compare(orders) if orders & Order::GREATER == 0 => "<=",
            Self::Compare(orders) if orders & Order::LESS == 0 => ">=",
            Self::Compare(_) => "!=",
            _ => return None,
        })
    }
}

/// A part of an expression, this many levels below its top.
struct ShownPart<'a>(&'a Expr, usize);

impl fmt::Display for ShownPart<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let &Self(Expr(node), depth) = self;
        let operand = |index: usize| Self(&node.operands[index], depth + 1);
        if depth > SHOWN_EXPRESSION_DEPTH && !node.operands.is_empty() {
            return f.write_str("…");
        }
        if let Some(symbol) = node.function.infix() {
            let (open, close) = if depth > 0 { ("(", ")") } else { ("", "") };
            return write!(f, "{open}{} {symbol} {}{close}", operand(0), operand(1));
        }
        match &node.function {
            Function::Column(name) => write!(f, "col({name:?})"),
            Function::Literal(value) => write!(f, "{value}"),
            Function::IsIn(values) => write!(f, "{}.is_in({} values)", operand(0), values.len()),
            Function::Cast(to) => write!(f, "{}.cast({to})", operand(0)),
            Function::When => {
                write!(f, "when({}).then({}).otherwise({})", operand(0), operand(1), operand(2))
            }
            Function::Named(method @ (Method::Not | Method::Negate)) => {
                write!(f, "{}{}", method.name(), operand(0))
            }
            Function::Named(method) => {
                let arguments = (1..node.operands.len()).map(|index| operand(index).to_string());
                let arguments = arguments.collect::<Vec<_>>().join(", ");
                write!(f, "{}.{}({arguments})", operand(0), method.name())
            }
            _ => f.write_str("…"),
        }
    }
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ShownPart(self, 0).fmt(f)
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Expr({self})")
    }
}
