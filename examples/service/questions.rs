//! The handlers that answer questions about a snapshot of a table.
//!
//! A `Query` blocks, so each runs inside `spawn`. It gets the closure's handle of the device, through
//! which a hang-up cancels it.

use std::iter::zip;

use axum::extract::{Path, State};
use axum::response::Response;
use pinframe::arrow_schema::{DataType, Schema};
use pinframe::{Expr, Query, Scalar, col};

use super::parameters::{Parameters, missing};
use super::refusal::Refusal;
use super::server::{Shared, send_table};

pub(super) async fn get_rows(
    State(service): Shared,
    Path(name): Path<String>,
    parameters: Parameters,
) -> Result<Response, Refusal> {
    let table = service.snapshot(&name)?;
    let condition = condition(parameters, table.schema())?;
    let rows = service.device.spawn(move |device| narrowed(Query::new(device, table), condition));
    send_table(&service.device, rows.await?.into_table()).await
}

pub(super) async fn get_totals(
    State(service): Shared,
    Path(name): Path<String>,
    mut parameters: Parameters,
) -> Result<String, Refusal> {
    let table = service.snapshot(&name)?;
    let of = parameters.take("of").ok_or_else(|| missing("of"))?;
    let condition = condition(parameters, table.schema())?;

    let labels = ["count", "sum", "min", "max", "mean"];
    let totals = [Expr::count, Expr::sum, Expr::min, Expr::max, Expr::mean].map(|it| it(col(&of)));
    let answers = service.device.spawn(move |device| {
        let query = Query::new(device, table);
        match condition {
            Some(condition) => query.reduce_where(&condition, &totals),
            None => query.reduce(&totals),
        }
    });
    Ok(zip(labels, answers.await?).map(|(label, answer)| format!("{label} {answer}\n")).collect())
}

pub(super) async fn get_top(
    State(service): Shared,
    Path(name): Path<String>,
    mut parameters: Parameters,
) -> Result<Response, Refusal> {
    let table = service.snapshot(&name)?;
    let by = col(parameters.take("by").ok_or_else(|| missing("by"))?);
    let k = parameters.take_count("k")?.ok_or_else(|| missing("k"))?;
    let condition = condition(parameters, table.schema())?;
    let rows = service
        .device
        .spawn(move |device| narrowed(Query::new(device, table), condition)?.top_k(k, &by));
    send_table(&service.device, rows.await?.into()).await
}

fn narrowed(query: Query, condition: Option<Expr>) -> pinframe::Result<Query> {
    match condition {
        Some(condition) => query.filter(&condition),
        None => Ok(query),
    }
}

/// Reads `where` and its bounds, which must be all the parameters that are left.
fn condition(mut parameters: Parameters, schema: &Schema) -> Result<Option<Expr>, Refusal> {
    let [name, above, below, equals] =
        ["where", "above", "below", "equals"].map(|name| parameters.take(name));
    parameters.refuse_the_rest()?;
    let Some(name) = name else {
        return above.or(below).or(equals).map_or(Ok(None), |_| Err(missing("where")));
    };
    // The query itself refuses a column that is not there.
    let as_text = schema.field_with_name(&name).is_ok_and(|field| is_text(field.data_type()));
    let value = |text: String| if as_text { Scalar::Text(text) } else { parsed(text) };
    let tests = [
        above.map(|bound| col(&name).gt(value(bound))),
        below.map(|bound| col(&name).lt(value(bound))),
        equals.map(|bound| col(&name).eq(value(bound))),
    ];
    match tests.into_iter().flatten().reduce(|all, test| all & test) {
        None => Err(Refusal::bad_input(r#""where" needs "above", "below" or "equals""#)),
        condition => Ok(condition),
    }
}

fn is_text(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_text(values),
        other => other.is_string(),
    }
}

/// What is neither a number nor a Boolean stays text, so that the query's error names both types.
fn parsed(text: String) -> Scalar {
    let integer = text.parse().map(Scalar::Integer);
    let number = integer.or_else(|_| text.parse().map(Scalar::Float));
    number.or_else(|_| text.parse().map(Scalar::Boolean)).unwrap_or(Scalar::Text(text))
}
