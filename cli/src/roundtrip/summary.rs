//! What `roundtrip` prints once the data has come back unchanged.

use std::path::Path;

use indicatif::HumanCount;
use serde_json::{Value, json};

use super::WARM_RUNS;
use crate::args::Via;
use crate::input::Input;
use crate::link::{Ceilings, Link};
use crate::report::{self, fact};

pub(super) struct Summary<'a> {
    pub(super) file: &'a Path,
    pub(super) output: Option<&'a Path>,
    pub(super) input: &'a Input,
    pub(super) via: Via,
    pub(super) bytes: usize,
    pub(super) device: String,
    pub(super) link: Result<Link, String>,
    /// The measured ceilings. The host device has none.
    pub(super) ceilings: Option<Result<Ceilings, String>>,
    pub(super) upload: Times,
    pub(super) download: Times,
}

/// The seconds that the calls in one direction took.
#[derive(Debug, PartialEq)]
pub(super) struct Times {
    first: f64,
    warm: f64,
}

impl Times {
    /// Takes the seconds of the first call, followed by those of the warm calls.
    pub(super) fn of(mut seconds: Vec<f64>) -> Self {
        let first = seconds.remove(0);
        seconds.sort_by(f64::total_cmp);
        Self { first, warm: seconds[seconds.len() / 2] }
    }
}

struct Direction<'a> {
    name: &'static str,
    times: &'a Times,
    ceiling: Option<f64>,
}

struct Rate {
    seconds: f64,
    gb_per_s: f64,
    of_pcie_peak: Option<f64>,
    of_ceiling: Option<f64>,
}

impl Summary<'_> {
    fn directions(&self) -> [Direction<'_>; 2] {
        let ceilings = self.ceilings.as_ref().and_then(|measured| measured.as_ref().ok());
        [
            Direction {
                name: "upload",
                times: &self.upload,
                ceiling: ceilings.map(|both| both.upload),
            },
            Direction {
                name: "download",
                times: &self.download,
                ceiling: ceilings.map(|both| both.download),
            },
        ]
    }

    fn rate(&self, seconds: f64, ceiling: Option<f64>) -> Rate {
        let gb_per_s = self.bytes as f64 / seconds / 1e9;
        Rate {
            seconds,
            gb_per_s,
            of_pcie_peak: self.link.as_ref().ok().map(|link| gb_per_s / link.peak_gb_per_s()),
            of_ceiling: ceiling.map(|ceiling| gb_per_s / ceiling),
        }
    }

    fn passes_a_ceiling(&self) -> bool {
        self.directions().into_iter().any(|Direction { times, ceiling, .. }| {
            self.rate(times.first.min(times.warm), ceiling).of_ceiling > Some(1.0)
        })
    }

    pub(super) fn to_json(&self) -> Value {
        let table = &self.input.table;
        let via = match self.via {
            Via::Arrow => "arrow",
            Via::Polars => "polars",
        };
        let mut object = json!({
            "link": self.link.as_ref().ok().map(|link| link.to_json()),
            "file": self.file.to_string_lossy(),
            "format": crate::input::key_of(self.input.format),
            "via": via,
            "rows": table.rows(),
            "columns": table.schema.fields().len(),
            "batches": table.batches.len(),
            "bytes": self.bytes,
            "identical": true,
            "warnings": self.input.warnings,
            "output": self.output.map(Path::to_string_lossy),
            "warm_runs": WARM_RUNS,
        });
        for Direction { name, times, ceiling } in self.directions() {
            let call = |seconds| {
                let rate = self.rate(seconds, ceiling);
                json!({
                    "seconds": rate.seconds,
                    "gb_per_s": rate.gb_per_s,
                    "of_pcie_peak": rate.of_pcie_peak,
                    "of_ceiling": rate.of_ceiling,
                })
            };
            object[name] = json!({
                "first": call(times.first),
                "warm": call(times.warm),
                "ceiling_gb_per_s": ceiling,
            });
        }
        object
    }

    pub(super) fn to_text(&self) -> String {
        let is_gpu = self.ceilings.is_some();
        let table = &self.input.table;
        let contents = format!(
            "{}, {}, {}, {}",
            counted(table.rows(), "row", "rows"),
            counted(table.schema.fields().len(), "column", "columns"),
            counted(table.batches.len(), "batch", "batches"),
            report::bytes(self.bytes),
        );
        let mut lines = vec![
            fact("file", format_args!("{} ({})", self.file.display(), self.input.format)),
            fact("table", contents),
            fact("device", &self.device),
            fact("link", report::link(&self.link, is_gpu)),
        ];
        lines.extend(self.ceilings.as_ref().map(|measured| match measured {
            Ok(ceilings) => fact("ceiling", ceilings),
            Err(reason) => fact("ceiling", format_args!("not measured: {reason}")),
        }));
        let result = match self.via {
            Via::Arrow => "identical bit for bit, with schema and metadata",
            Via::Polars => "an equal Polars frame, with names, dtypes and nulls",
        };
        lines.push(fact("result", result));
        lines.extend(self.output.map(|path| fact("output", path.display())));

        let row = |[call, time, rate, of_peak, of_ceiling]: [&str; 5]| {
            let shares =
                if is_gpu { format!("{of_peak:>14}{of_ceiling:>12}") } else { String::new() };
            format!("{call:<22}{time:>10}{rate:>9}{shares}")
        };
        lines.extend([String::new(), row(["", "time", "GB/s", "of PCIe peak", "of ceiling"])]);
        for Direction { name, times, ceiling } in self.directions() {
            for (call, seconds) in [("first call", times.first), ("warm", times.warm)] {
                let rate = self.rate(seconds, ceiling);
                lines.push(row([
                    &format!("{name}, {call}"),
                    &report::duration(rate.seconds),
                    &format!("{:.2}", rate.gb_per_s),
                    &report::percent(rate.of_pcie_peak),
                    &report::percent(rate.of_ceiling),
                ]));
            }
        }
        lines.extend([String::new(), format!("Warm is the median of {WARM_RUNS} later calls.")]);
        if self.passes_a_ceiling() {
            lines.push(report::COLUMN_BYTES.into());
        }
        lines.extend(report::caveats(is_gpu).map(str::to_owned));
        lines.join("\n")
    }
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{} {}", HumanCount(count as u64), if count == 1 { one } else { many })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use pinframe::arrow_schema::Schema;

    use super::*;
    use crate::table::Table;

    /// Returns the summary of a gigabyte on a GPU, as text and as JSON.
    fn printed(link: Result<Link, String>) -> (String, Value) {
        printed_after(0.25, link)
    }

    fn printed_after(warm_download: f64, link: Result<Link, String>) -> (String, Value) {
        let table = Table { schema: Arc::new(Schema::empty()), batches: Vec::new() };
        let summary = Summary {
            file: Path::new("in.parquet"),
            output: None,
            input: &Input { format: pinframe::FileFormat::Parquet, table, warnings: Vec::new() },
            via: Via::Arrow,
            bytes: 1_000_000_000,
            device: "cuda:0".into(),
            link,
            ceilings: Some(Ok(Ceilings { upload: 5.0, download: 6.25 })),
            upload: Times { first: 1.0, warm: 0.5 },
            download: Times { first: 2.0, warm: warm_download },
        };
        (summary.to_text(), summary.to_json())
    }

    fn row<'a>(text: &'a str, name: &str) -> Vec<&'a str> {
        let row = text.lines().find_map(|line| line.strip_prefix(name));
        row.unwrap().split_whitespace().collect()
    }

    #[test]
    fn the_first_call_stays_out_of_the_median() {
        let times = Times::of(vec![9.0, 5.0, 1.0, 4.0, 2.0, 3.0]);
        assert_eq!(times, Times { first: 9.0, warm: 3.0 });
    }

    #[test]
    fn shares_are_of_the_link_and_of_each_directions_ceiling() {
        let (text, json) = printed(Ok(Link::new(2, 16).unwrap()));
        assert_eq!(row(&text, "upload, first call"), ["1.00", "s", "1.00", "12.5%", "20.0%"]);
        assert_eq!(row(&text, "download, warm"), ["250.00", "ms", "4.00", "50.0%", "64.0%"]);
        assert!(!text.contains(report::NOT_A_GPU));
        assert_eq!(json["download"]["warm"]["of_pcie_peak"], 0.5);
        assert_eq!(json["upload"]["warm"]["of_ceiling"], 0.4);
    }

    #[test]
    fn only_a_rate_above_the_ceiling_is_explained() {
        let is_explained = |seconds| {
            printed_after(seconds, Err("no NVML".into())).0.contains(report::COLUMN_BYTES)
        };
        assert_eq!([0.25, 0.125].map(is_explained), [false, true]);
    }

    #[test]
    fn the_share_of_the_ceiling_needs_no_nvml() {
        let (text, json) = printed(Err("no NVML".into()));
        assert_eq!(row(&text, "link"), ["unknown:", "no", "NVML"]);
        assert_eq!(row(&text, "download, warm")[3..], ["-", "64.0%"]);
        assert_eq!(json["download"]["warm"]["of_pcie_peak"], Value::Null);
        assert_eq!(json["download"]["warm"]["of_ceiling"], 0.64);
    }
}
