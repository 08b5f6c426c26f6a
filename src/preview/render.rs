//! Laying a preview out as text or as HTML.

use unicode_width::UnicodeWidthStr;

use super::escape::html_escaped;
use super::{Preview, ShownColumn};
use crate::column::DeviceTable;
use crate::device::Device;

const NO_VALUES: &str = "The values are not shown";

/// Returns a line such as `1,000 rows, 2 columns, 13.0 kB on cuda:0`.
pub(super) fn summary(device: &Device, table: &DeviceTable) -> String {
    let rows = counted(table.num_rows(), "row");
    let columns = counted(table.schema().fields().len(), "column");
    let bytes = table.bytes();
    let units = [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)];
    let size = match units.into_iter().find(|&(_, scale)| bytes as f64 >= scale) {
        Some((unit, scale)) => format!("{:.1} {unit}", bytes as f64 / scale),
        None => counted(bytes, "byte"),
    };
    format!("{rows}, {columns}, {size} on {}", device.info().selector())
}

fn counted(count: usize, noun: &str) -> String {
    let mut digits = count.to_string();
    for position in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(position, ',');
    }
    format!("{digits} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(super) fn text(preview: &Preview) -> String {
    let mut lines: Vec<String> = Vec::new();
    for column in &preview.columns {
        let header = [&column.name, &column.type_name];
        let width = header.into_iter().chain(&column.cells).map(|it| it.width()).max().unwrap_or(0);
        let rule = "─".repeat(width);
        lines.resize(header.len() + 1 + column.cells.len(), String::new());
        let entries = header.into_iter().chain([&rule]).chain(&column.cells);
        for (line, entry) in lines.iter_mut().zip(entries) {
            let padding = " ".repeat(width - entry.width());
            let (left, right) =
                if column.is_numeric { (&padding, entry) } else { (entry, &padding) };
            line.extend([left, right, "  "]);
        }
    }
    let failure = preview.failure.as_ref().map(|reason| format!("{NO_VALUES}: {reason}"));
    let mut all = vec![preview.summary.as_str()];
    all.extend(lines.iter().map(|line| line.trim_end()));
    all.extend(failure.as_deref());
    all.join("\n")
}

pub(super) fn html(preview: &Preview) -> String {
    let row = |tag: &str, entry: &dyn Fn(&ShownColumn) -> &str| {
        let cells = preview.columns.iter().map(|column| {
            let side = if column.is_numeric { "right" } else { "left" };
            let text = html_escaped(entry(column));
            format!("<{tag} style=\"text-align: {side}; white-space: pre\">{text}</{tag}>")
        });
        format!("<tr>{}</tr>\n", cells.collect::<String>())
    };
    let head = row("th", &|column| &column.name) + &row("td", &|column| &column.type_name);
    let rows = preview.columns.first().map_or(0, |column| column.cells.len());
    let body: String = (0..rows).map(|index| row("td", &|column| &column.cells[index])).collect();
    let failure = preview.failure.as_deref().map_or_else(String::new, |reason| {
        format!("<small>{NO_VALUES}: {}</small>\n", html_escaped(reason))
    });
    // Without these two classes, a notebook typesets the text between dollar signs as a formula.
    format!(
        "<div class=\"tex2jax_ignore mathjax_ignore\">\n<small>{}</small>\n\
         <table class=\"dataframe\">\n<thead>\n{head}</thead>\n<tbody>\n{body}</tbody>\n</table>\n\
         {failure}</div>",
        html_escaped(&preview.summary)
    )
}
